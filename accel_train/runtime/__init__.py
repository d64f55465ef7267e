"""Processes, devices, signals and threads."""
