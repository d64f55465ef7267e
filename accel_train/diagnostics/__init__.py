"""Warnings and refusals that judge a run from the outside, by the outcome of its steps."""
