import os
import re
import subprocess
import sys

import pytest

from accel_train.base.spinning import SPINS


@pytest.mark.skipif(sys.platform != "linux", reason="asks GNU OpenMP")
@pytest.mark.parametrize(("chosen", "spins"), [({}, SPINS), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")])
def test_openmp_spins_briefly_unless_the_user_chose_and_the_environment_stays(chosen, spins):
    code = "import os, accel_train; assert 'GOMP_SPINCOUNT' not in os.environ"
    environment = os.environ | chosen | {"OMP_DISPLAY_ENV": "VERBOSE"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert re.search(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)[1] == spins
