"""Validation, testing, visualisation and the best model."""
