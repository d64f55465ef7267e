"""A launch's start, its decisions between steps, and its end."""
