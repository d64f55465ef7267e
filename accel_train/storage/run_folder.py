"""The run folder: its lock, its record (`run.json`), and the care for whatever else lies in it."""

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Unpack, cast

from accel_train.base.atomic_files import check_format, unused_path, write_json
from accel_train.base.errors import UserError, shortlist
from accel_train.storage import layout
from accel_train.storage.records import RunRecord

log = logging.getLogger(__name__)

RUN_FORMAT = 1

_locked_here: set[Path] = set()
_record_lock = threading.Lock()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A POSIX lock: the kernel frees it when its owner dies, and loader workers do not inherit it."""
    in_use = f"{folder} is in use by another launch"
    if folder.resolve() in _locked_here:
        raise UserError(f"{in_use} in this process. Close that generator first, or choose another --out.")
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_to_overwrite(folder)
        descriptor = os.open(folder / layout.LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(f"--out {folder} cannot be used as a folder: {error.strerror}. Choose another.") from None
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                owner = os.read(descriptor, 200).decode(errors="replace").strip()
                raise UserError(f"{in_use} ({owner}). Stop that one, or choose another --out.") from None
            log.warning(f"The file system of {folder} has no locks, so a second launch on it would go unnoticed.")
        _locked_here.add(folder := folder.resolve())
        try:
            with suppress(OSError):  # a full disk must not keep a run from saying that it is finished
                os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(199).encode(), 0)
            yield
        finally:
            _locked_here.discard(folder)
            if is_new and folder.is_dir() and os.listdir(folder) == [layout.LOCK]:  # refused before it began
                (folder / layout.LOCK).unlink()
                folder.rmdir()
    finally:
        os.close(descriptor)


def _refuse_to_overwrite(folder: Path) -> None:
    if read_record(folder) or any(folder.glob(f"{layout.CHECKPOINTS}/step-*/state.json")):
        return
    if taken := [name for name in layout.OWN_NAMES if os.path.lexists(folder / name)]:
        raise UserError(
            f"--out {folder} is not a run folder, and a run would overwrite its {shortlist(taken)}. "
            "Choose a new or empty folder."
        )


def read_record(folder: Path) -> RunRecord:
    """Empty where there is no run."""
    try:
        record = json.loads(_read_patiently(folder / layout.RECORD))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return {}
    except OSError as error:  # taken for no run, it would be overwritten
        raise UserError(f"Cannot read {folder / layout.RECORD}: {error.strerror}. Mend that, and try again.") from None
    if not isinstance(record, dict) or "run_id" not in record or "format_version" not in record:
        return {}
    check_format(folder / layout.RECORD, record["format_version"], RUN_FORMAT)
    return cast(RunRecord, record)


def _read_patiently(path: Path) -> bytes:
    """A network file system fails now and then, as when another machine has just replaced the file."""
    for pause in (0.05, 0.5, 2.0):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.EIO, errno.EAGAIN, errno.ETIMEDOUT):
                raise
            time.sleep(pause)
    return path.read_bytes()


def update_record(folder: Path, **changes: Unpack[RunRecord]) -> RunRecord:
    with _record_lock:
        record = read_record(folder)
        if not record and (folder / layout.RECORD).is_file():
            kept = (folder / layout.RECORD).rename(unused_path(folder / f"damaged-{layout.RECORD}"))
            log.warning(f"{folder / layout.RECORD} is damaged. It is set aside as {kept.name}.")
        updated = (record or RunRecord(format_version=RUN_FORMAT, run_id=uuid.uuid4().hex[:12])) | changes
        if updated != record:
            write_json(folder / layout.RECORD, updated)
        return updated


def add_notice(folder: Path, step: int, text: str) -> None:
    log.warning(f"Notice: {text}")
    notices = read_record(folder).get("notices", [])
    if not any((notice["step"], notice["text"]) == (step, text) for notice in notices):
        update_record(folder, notices=[*notices, {"time": time.strftime("%F %T"), "step": step, "text": text}])


def is_finished(folder: Path) -> bool:
    has_results = all((folder / name).exists() for name in (layout.MODEL, layout.RESULTS))
    return has_results and bool(read_record(folder).get("finished"))


def set_aside(folder: Path, names: Iterable[str], label: str) -> Path | None:
    """Move what exists of `names` into `set-aside/`."""
    present = [name for name in names if os.path.lexists(folder / name)]
    if not present:
        return None
    target = unused_path(folder / layout.SET_ASIDE / label)
    for name in present:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(target / name)
    return target


def start_over(folder: Path) -> None:
    """The record moves last: until then, what is left still counts as a run's."""
    evaluation = [layout.EVALUATION] if read_record(folder / layout.EVALUATION) else []
    if target := set_aside(folder, [*read_record(folder).get("exports", []), *evaluation, *layout.OWN_NAMES], "run"):
        log.info(f"The old run is set aside in {target}")
