"""Refuse a method that was written for the loop, and that nothing would ever call."""

import difflib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

from accel_train.base.hazards import Hazard
from accel_train.config.task_code import TaskCode
from accel_train.config.task_lookup import task_file
from accel_train.task import Task, defines

ALSO_NAMES_OF_HELPERS = ("embed", "render_view", "viewpoints")
"""With other arguments these are the user's own, and may be called from anywhere. No result depends on them."""


def uncalled_methods(task: Task) -> Iterator[Hazard]:
    """Those with a misspelt name, or with other arguments than the loop gives."""
    cls = type(task)
    unused = [name for name, member in vars(Task).items() if inspect.isfunction(member) and not defines(task, name)]
    for name in dir(cls):
        if name.startswith("_") or name in ALSO_NAMES_OF_HELPERS or not _is_own_function(cls, name):
            continue
        if hasattr(Task, name):
            meant = [name] if name in unused else []
        else:
            meant = difflib.get_close_matches(name, unused, n=1, cutoff=0.86)
        if not meant or _is_called_by_user(task, name):
            continue
        form = f"{meant[0]}({', '.join(inspect.signature(getattr(Task, meant[0])).parameters)})"
        if meant == ["batch_losses"]:
            form += " beside embed(self, model, batch, progress)"
        yield Hazard(
            "methods",
            f"The loop never calls {cls.__name__}.{name}. It would call {form}.",
            "Write it so or, if it is a helper of your own, begin its name with an underscore.",
        )


def _is_own_function(cls: type[Task], name: str) -> bool:
    member = getattr(cls, name)
    is_field = name in getattr(cls, "__dataclass_fields__", ())
    return inspect.isfunction(member) and member is not getattr(Task, name, None) and not is_field


def _is_called_by_user(task: Task, name: str) -> bool:
    code = TaskCode(task, set(dir(type(task))) - {name}, with_recipes=True)
    # The caller may be anywhere in the project, like a script or a copy of the loop.
    folders = {file.parent for file in (task_file(type(task)), Path(sys.argv[0])) if file and file.suffix == ".py"}
    files = code.files.union(*(folder.glob("*.py") for folder in folders))
    call = f".{name}(".encode()
    return name in code.names or (not hasattr(Task, name) and any(call in f.read_bytes() for f in files if f.is_file()))
