"""train.py, killed at the audit event KILL_AT="name ending-of-a-path" once the file ARMED exists."""

import os
import runpy
import signal
import sys
from pathlib import Path

event, ending = os.environ["KILL_AT"].split()


def kill_at_event(name, arguments):
    if name == event and any(str(a).endswith(ending) for a in arguments) and os.path.exists(os.environ["ARMED"]):
        os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(kill_at_event)
runpy.run_path(str(Path(__file__).parents[1] / "train.py"), run_name="__main__")
