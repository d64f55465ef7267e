"""Train a recipe, or a task of your own:

accelerate launch train.py radiance --task.data path/to/scene --out runs/scene
accelerate launch train.py path/to/file.py:Class --help
"""

import accel_train
from accel_train.loop import train

if __name__ == "__main__":
    with accel_train.command(default_task="radiance") as (task, config):
        for _step in accel_train.run(task, config, loop=train):
            pass  # Your code can go here: it runs after each optimizer step, on every process.
