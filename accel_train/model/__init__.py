"""The task's model: building, wrapping, averaging, saving and exporting it."""
