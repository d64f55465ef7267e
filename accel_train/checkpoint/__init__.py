"""Checkpoints: their folders, their contents, when they are written, and their mirror."""
