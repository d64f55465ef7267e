"""Find a task by its recipe name or as `file.py:Class`, and import only that one."""

import dataclasses
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from accel_train.base.errors import UserError, no_match
from accel_train.task import Task, class_defines

RECIPES = {
    "radiance": ("Radiance", "a radiance field from posed images"),
    "splat": ("Splat", "3D Gaussian splats from posed images"),
    "surface": ("Surface", "a mesh from posed photos, by Neuralangelo's method"),
    "sdf": ("Sdf", "a mesh as a neural distance field with levels of detail"),
    "multiview": ("Multiview", "cameras, depth and points from a few images, in VGGT's shape"),
    "motion": ("Motion", "full-body motion from six body-worn sensors, by diffusion"),
    "text": ("LanguageModel", "a small GPT, or a Hugging Face model, on a text file"),
}
IMPORTS_PARTS = re.compile(rb"accel_train\.parts|from accel_train import (\([^)]*|.*)\bparts\b")
_being_imported: list[Path] = []


def find_task(reference: str) -> type[Task]:
    if reference in RECIPES:
        return getattr(importlib.import_module(f"accel_train.recipes.{reference}"), RECIPES[reference][0])
    file, _, name = reference.rpartition(":") if ".py:" in reference else (reference, "", "")
    if not file.endswith(".py"):
        error = no_match("The recipe", reference, RECIPES)
        raise UserError(f"{error} Name a task of your own as path/to/file.py:Class.")
    module = _import_file(Path(file))
    tasks = {k: v for k, v in vars(module).items() if isinstance(v, type) and issubclass(v, Task) and v is not Task}
    own = [task for task in tasks.values() if task.__module__ == module.__name__]
    if not name and len(own) == 1:
        return check_task_class(own[0])
    if name in tasks:
        return check_task_class(tasks[name])
    if not tasks:
        raise UserError(f"{file} holds no task. A task is a dataclass that subclasses accel_train.Task.")
    problem = f"has no task {name!r}" if name else "holds several tasks"
    raise UserError(f"{file} {problem}. Its tasks: {', '.join(tasks)}. Name one like {file}:{next(iter(tasks))}.")


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"The task file {path} does not exist. Check the path; it is relative to {Path.cwd()}.")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the task imports its neighbours
    # Under its own name where that is free, so that a spawned loader worker can import it again.
    name, taken = path.stem, sys.modules.get(path.stem)
    found = importlib.util.find_spec(name) if name.isidentifier() and not taken else None
    origin = getattr(taken, "__file__", None) if taken else found and found.origin
    if not origin or Path(origin).resolve() != path:
        name = f"task_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        _being_imported.append(path)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            _being_imported.pop()
    return sys.modules[name]


def refuse_training_on_import() -> None:
    """A command that only looks for the task in a script must not run that script's training."""
    if _being_imported:
        raise UserError(
            f"{_being_imported[-1]} starts to train as it is imported, and this command only needs its task. "
            'Put those lines under `if __name__ == "__main__":`.'
        )


def check_task_class(cls: type[Task]) -> type[Task]:
    annotations = inspect.get_annotations(cls)
    if "__dataclass_fields__" not in vars(cls) and (annotations or not dataclasses.is_dataclass(cls)):
        raise UserError(f"{cls.__name__} is not a dataclass, so its fields cannot be flags. Put @dataclass above it.")
    for method in ("build_data", "build_model", "losses"):
        if not (class_defines(cls, method) or (method == "losses" and class_defines(cls, "batch_losses"))):  # type: ignore[arg-type]
            raise UserError(
                f"{cls.__name__} has no method {method} with the right arguments. A task needs build_data(), "
                "build_model(), and either losses(model, batch, progress) or both embed(model, batch, progress) and "
                "batch_losses(model, embeddings, progress)."
            )
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if field.name in ("data_info", "helper_models", "state_dict", "load_state_dict"):
            raise UserError(f"The field {cls.__name__}.{field.name} hides Task.{field.name}. Give it another name.")
    return cls


def task_name(cls: type[Task]) -> str:
    """The recipe's name, or the class's."""
    package = cls.__module__.split(".")
    return package[2] if package[:2] == ["accel_train", "recipes"] else cls.__name__


def task_file(cls: type[Task]) -> Path | None:
    """Where a user's task is written; None for a recipe, or for a class typed into a notebook."""
    if cls.__module__.startswith("accel_train.recipes."):
        return None
    try:
        path = Path(inspect.getfile(cls))
    except (TypeError, OSError):
        return None
    return path if path.is_file() else None


def copied_loop(cls: type[Task]) -> Any:
    """The loop that `accel-train new` put beside the task, if there is one."""
    file = task_file(cls)
    is_copy = file and (copy := file.with_name("loop.py")).is_file() and IMPORTS_PARTS.search(copy.read_bytes())
    return _import_file(copy).train if is_copy else None


def task_reference(cls: type[Task]) -> str:
    """What `find_task` takes back."""
    file = task_file(cls)
    return f"{os.path.relpath(file)}:{cls.__name__}" if file else task_name(cls)


def is_same_task(reference: object, cls: type[Task]) -> bool:
    """A task's file may move, so only the name counts."""
    return str(reference).rpartition(":")[2] == task_name(cls)
