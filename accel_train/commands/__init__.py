"""The `accel-train` command."""

import importlib
import sys
from pathlib import Path

import accel_train
from accel_train.base.errors import UserError, no_match
from accel_train.commands.entry import command_for, errors_for_people
from accel_train.config.task_lookup import copied_loop

TOOLS = {
    "new": ("commands.new", "write a project with its own copy of the loop"),
    "check": ("commands.check", "try a task for the faults that make runs quietly wrong"),
    "replay": ("commands.replay", "rebuild the moment before a step, and examine that step"),
    "report": ("commands.report", "write one page about a run, or compare several"),
    "view": ("commands.view", "look around a run's scene in the browser"),
    "render": ("commands.render", "write a video of a run's scene"),
    "poses": ("recipes.scenes.poses", "find the camera poses of a video or of photos"),
    "animate": ("recipes.motion.animate", "turn a recording of sensors into a BVH file, by a motion run"),
    "reconstruct": ("recipes.multiview.reconstruct", "turn images into a point cloud, by a multiview run"),
}


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0] in TOOLS:
        with errors_for_people():
            importlib.import_module(f"accel_train.{TOOLS[arguments[0]][0]}").main(arguments[1:])
        return
    if arguments in (["-h"], ["--help"]):
        print("\n".join(f"accel-train {name:12} {about}" for name, (_, about) in TOOLS.items()), "Or train:", sep="\n")
    if len(arguments) > 1 and arguments[0].isidentifier() and not arguments[1].startswith("-"):
        with errors_for_people():
            raise UserError(f"{no_match('The command', arguments[0], TOOLS)} To train, name just the task.")
    with command_for("task.py" if Path("task.py").is_file() else "radiance", None, copied_loop) as (task, config):
        for _ in accel_train.run(task, config, loop=copied_loop(type(task))):
            pass
