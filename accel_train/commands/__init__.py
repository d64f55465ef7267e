"""The `accel-train` command."""

import importlib
import sys

import accel_train
from accel_train.cli import errors_for_people

TOOLS = {
    "new": "write a project with its own copy of the loop",
    "check": "try a task for the faults that make runs quietly wrong",
    "report": "write one page about a run, or compare several",
}


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0] in TOOLS:
        with errors_for_people():
            importlib.import_module(f"accel_train.commands.{arguments[0]}").main(arguments[1:])
        return
    if arguments in (["-h"], ["--help"]):
        print("\n".join(f"accel-train {name:7} {about}" for name, about in TOOLS.items()), "Or train:", sep="\n")
    with accel_train.command() as (task, config):
        for _ in accel_train.run(task, config):
            pass
