"""`accel-train check` with the arguments of train.py."""

import sys

from accel_train.commands.check import main

if __name__ == "__main__":
    main(sys.argv[1:])
