"""Tests that draw their own tasks and settings: see docs/contributing.md."""
