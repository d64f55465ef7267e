"""From datasets to the micro-batches of each step."""
