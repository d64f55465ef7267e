"""Files on disk: the run folder, checkpoints and weights. Nothing here knows a `Run`."""
