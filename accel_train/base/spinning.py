"""Import torch with a bound on how long OpenMP's idle threads spin, unless the user has chosen.

By default they spin for milliseconds. On a busy machine they so take the core from the very thread that they wait for,
and a run becomes twenty times slower. Not spinning at all costs a quiet machine a third. GNU OpenMP reads the bound
only as it loads, so a script that imports torch before accel_train keeps the default.
"""

import importlib
import os

SPINS = "4000"

if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
    os.environ["GOMP_SPINCOUNT"] = SPINS
    try:
        importlib.import_module("torch")
    finally:
        del os.environ["GOMP_SPINCOUNT"]
