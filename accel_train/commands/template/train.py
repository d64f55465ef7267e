"""accelerate launch train.py [file.py:Class] [flags]; --help lists the flags."""

from pathlib import Path

from loop import train  # this project's own copy: an edit to it takes effect

import accel_train

if __name__ == "__main__":
    with accel_train.command(default_task=str(Path(__file__).with_name("task.py")), loop=train) as (task, config):
        for _step in accel_train.run(task, config, loop=train):
            pass  # Your code can go here: it runs after each optimizer step, on every process.
