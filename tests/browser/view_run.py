"""`accel-train view`, from the arguments that a `Job` gives its script."""

import sys

from accel_train.commands import main

task, _, run, *flags = sys.argv[1:]
sys.argv[1:] = ["view", run, "--task", task, *flags]
main()
