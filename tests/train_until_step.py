"""train.py with the copied loop beside the task, if any. It is killed after the step KILL_AFTER."""

import os
import signal
import threading

import accel_train
from accel_train.commands.entry import command_for
from accel_train.config.task_lookup import copied_loop

with command_for("radiance", None, copied_loop) as (task, config):
    for step in accel_train.run(task, config, copied_loop(type(task))):
        if step.step == int(os.environ.get("KILL_AFTER", 0)):
            for thread in threading.enumerate():
                if thread.name == "checkpoint":
                    thread.join()
            os.kill(os.getpid(), signal.SIGKILL)
