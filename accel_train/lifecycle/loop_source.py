"""Which loop trains a run: a checksum of its code, and the names in it."""

import ast
import hashlib
import inspect
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from accel_train.storage.records import LoopIdentity

OWN_LOOP = "accel_train.loop.train"


@dataclass(frozen=True)
class LoopSource:
    identity: LoopIdentity
    names: frozenset[str] | None
    """None for the package's own code."""


def loop_source(frame: FrameType) -> LoopSource:
    """Of the function that runs in this frame. Its whole file counts, since helpers may stand beside it."""
    code, module = frame.f_code, frame.f_globals.get("__name__", "")
    is_own = module.startswith("accel_train.")
    name = f"{module}.{code.co_name}" if is_own else f"{Path(code.co_filename).name}:{code.co_name}"
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):  # typed at a prompt
        return LoopSource({"name": name, "checksum": None}, None if is_own else frozenset(code.co_names))
    names = set()
    for node in ast.walk(tree):
        names.add(getattr(node, "attr", None) or getattr(node, "id", ""))
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""  # a docstring
    checksum = hashlib.sha256(f"{code.co_name}\n{ast.unparse(tree)}".encode()).hexdigest()
    return LoopSource({"name": name, "checksum": checksum}, None if is_own else frozenset(names))


def describe_change(old: LoopIdentity | None, new: LoopIdentity | None) -> str | None:
    """The package's own loop may change with a release, and keeps its results. `replay` trains nothing."""
    if not (old and new) or old["name"] == new["name"] == OWN_LOOP or new["name"].startswith("accel_train.commands."):
        return None
    if old["checksum"] == new["checksum"] and (old["checksum"] or old["name"] == new["name"]):
        return None
    if old["name"] == new["name"]:
        return f"the loop ({new['name']}) was edited since the run was saved."
    return f"the run was trained by the loop {old['name']}, and resumes under {new['name']}, whose code differs."
