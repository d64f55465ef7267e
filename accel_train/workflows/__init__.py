"""What calls the loop: a plain run, phases, a dry run, and evaluation without training."""
