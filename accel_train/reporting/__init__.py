"""All that a run tells: curves, pictures, logs, trackers, results and the report."""
