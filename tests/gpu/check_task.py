"""`accel-train check` with the arguments of train.py."""

import os
import sys

import stand_in

from accel_train.commands.check import main

if __name__ == "__main__":
    main(sys.argv[1:])
elif "STAND_IN" in os.environ:  # in the process of a trial, which imports this file again
    stand_in.install()
