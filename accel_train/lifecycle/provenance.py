"""What a run comes from, besides settings and data: the task's and the loop's code, hidden fields, first weights."""

import ast
import hashlib
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from accel_train.base.errors import UserError, shortlist
from accel_train.config.conversion import flag_name, flatten
from accel_train.config.privacy import HIDDEN, HiddenFields, hash_hidden
from accel_train.config.schema import Config
from accel_train.config.task_code import TaskCode
from accel_train.storage import weight_sources
from accel_train.storage.records import Code, Identity, LoopIdentity, Start
from accel_train.task import Task

OWN_LOOP = "accel_train.loop.train"


def code_of(task: Task) -> Code:
    return {"python": "{}.{}".format(*sys.version_info), "checksums": TaskCode(task).checksums()}


def describe_edit(old: Code | None, new: Code | None) -> str | None:
    """None also where it cannot be told."""
    if not (old and new) or old["python"] != new["python"]:
        return None
    before, now = old["checksums"], new["checksums"]
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    return f"the task's code was edited: {shortlist(changed, 4)}" if changed else None


def hashes_for(hidden: Mapping[str, Any], earlier: Identity | None) -> HiddenFields:
    """With the run's own salt, so that they can be compared."""
    return hash_hidden(hidden, earlier["hidden"]["salt"] if earlier and "hidden" in earlier else None)


def changed_hidden_settings(old: Identity, new: Identity) -> list[str]:
    now, stated = new["hidden"]["hashes"], flatten(old["settings"])
    before = old["hidden"]["hashes"] if "hidden" in old else {}
    # It was not hidden then: it was empty, or an older release did not take it for a credential.
    plain = {path: stated[path] for path in now.keys() - before.keys() if isinstance(stated.get(path, 0), str | None)}
    plain = {path: value for path, value in plain.items() if HIDDEN not in (value or "")}
    before = before | hash_hidden(plain, new["hidden"]["salt"])["hashes"]
    known = flatten(new["settings"]).keys() | now.keys()  # a field that the task has lost has not changed
    changed = [path for path in before if path in known and before[path] != now.get(path) and path != "note"]
    return [f"{flag_name(path)}, which is hidden, has another value" for path in changed]


def start_of(config: Config) -> Start | None:
    """A later phase starts from the one before it, which is compared by itself."""
    source, phase = config.init_from, config._call.phase
    if source is None or (phase and phase.follows_another):
        return None
    try:
        fingerprint = weight_sources.fingerprint(source)
    except UserError:  # a new run says why, and one that has a checkpoint needs them no more
        fingerprint = ""
    return {"path": str(source.resolve()), "fingerprint": fingerprint}


def compare_starts(old: Start | None, new: Start | None, is_fork: bool) -> tuple[str | None, bool]:
    """How --init-from differs, if it does; and whether the run may go on all the same, should the user accept that."""
    if new is None:
        is_optional = old is None or is_fork or not os.path.exists(old["path"])
        return None if is_optional else f"--init-from: {old and old['path']} -> None", True
    if old and new["fingerprint"] in ("", old["fingerprint"]):
        return None, True
    if old and Path(old["path"]) == Path(new["path"]):
        return f"--init-from: {new['path']} holds other weights now", True
    return f"--init-from: {old and old['path']} -> {new['path']}", False


def with_first_start(identity: Identity, earlier: Identity) -> Identity:
    """The identity that a resumed run stores: it still started where it did, also if those weights are gone now."""
    kept, now = identity.copy(), identity.get("start")
    if "start" not in earlier:
        del kept["start"]
    elif now and not now["fingerprint"]:
        kept["start"] = earlier["start"]
    return kept


def identify_loop(frame: FrameType) -> LoopIdentity:
    """Of the function that runs in this frame. Its whole file counts, since helpers may stand beside it."""
    code, module = frame.f_code, frame.f_globals.get("__name__", "")
    is_own = module.startswith("accel_train.")
    name = f"{module}.{code.co_name}" if is_own else f"{Path(code.co_filename).name}:{code.co_name}"
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):  # typed at a prompt
        return {"name": name, "checksum": None}
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""  # a docstring
    checksum = hashlib.sha256(f"{code.co_name}\n{ast.unparse(tree)}".encode()).hexdigest()
    return {"name": name, "checksum": checksum}


def is_edited(old: LoopIdentity | None, new: LoopIdentity | None) -> bool:
    """Whether both are the user's same loop, with other code."""
    return bool(old and new and old["name"] == new["name"] != OWN_LOOP and old["checksum"] != new["checksum"])


def describe_change(old: LoopIdentity | None, new: LoopIdentity | None) -> str | None:
    """The package's own loop may change with a release, and keeps its results. `replay` trains nothing."""
    if not (old and new) or old["name"] == new["name"] == OWN_LOOP or new["name"].startswith("accel_train.commands."):
        return None
    if old["checksum"] == new["checksum"] and (old["checksum"] or old["name"] == new["name"]):
        return None
    if old["name"] == new["name"]:
        return f"the loop ({new['name']}) was edited since the run was saved."
    return f"the run was trained by the loop {old['name']}, and resumes under {new['name']}, whose code differs."
