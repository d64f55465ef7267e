"""The run folder: its lock, its record (`run.json`), and the care for whatever else lies in it."""

import errno
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Unpack, cast

from accel_train.base.errors import UserError, shortlist
from accel_train.base.files import check_format
from accel_train.config.layers import to_yaml
from accel_train.config.privacy import HiddenFields, without_credentials
from accel_train.storage import layout, own_files
from accel_train.storage.folder_lock import FolderLock
from accel_train.storage.records import Identity, RunRecord

log = logging.getLogger(__name__)

RUN_FORMAT = 1

_record_lock = threading.Lock()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    is_new, lock = not folder.exists(), FolderLock(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_to_overwrite(folder)
        lock.acquire()
    except OSError as error:
        raise UserError(f"--out {folder} cannot be used as a folder: {error.strerror}. Choose another.") from None
    try:
        yield
    finally:
        if is_new and not lock.is_taken():
            own_files.remove_unused_folder(folder)
        lock.release()


def _refuse_to_overwrite(folder: Path) -> None:
    if read_record(folder) or (folder / layout.WRITTEN).is_file():
        return
    taken = [name for name in layout.OWN_NAMES if os.path.lexists(folder / name)]
    if any(folder.glob(f"{layout.CHECKPOINTS}/step-*/state.json")):  # copied here, or run.json was lost
        config = folder / layout.CONFIG
        if config.is_file() and config.read_bytes().startswith(b"format_version: 1\nrecipe: "):
            return
        taken.remove(layout.CHECKPOINTS)
    if taken:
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
        raise UserError(f"Cannot read {folder / layout.RECORD}: {error.strerror}. Fix that, and try again.") from None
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
            kept = own_files.mark_as_damaged(folder / layout.RECORD)
            log.warning(f"{folder / layout.RECORD} is damaged. It is set aside as {kept.name}.")
        updated = (record or RunRecord(format_version=RUN_FORMAT, run_id=uuid.uuid4().hex[:12])) | changes
        if updated != record:
            own_files.write_json(folder / layout.RECORD, updated)
        return updated


def add_notice(folder: Path, step: int, text: str) -> None:
    log.warning(f"Notice: {text}")
    keep_notice(folder, step, text)


def keep_notice(folder: Path, step: int, text: str) -> None:
    text = without_credentials(text)
    notices = read_record(folder).get("notices", [])
    if not any((notice["step"], notice["text"]) == (step, text) for notice in notices):
        update_record(folder, notices=[*notices, {"time": time.strftime("%F %T"), "step": step, "text": text}])


def is_finished(folder: Path) -> bool:
    has_results = all((folder / name).exists() for name in (layout.MODEL, layout.RESULTS))
    return has_results and bool(read_record(folder).get("finished"))


def write_settings(folder: Path, settings: Mapping[str, Any], hidden: HiddenFields | None) -> None:
    """`config.yaml`, and apart from it what tells whether a hidden field is the same."""
    own_files.write_text(folder / layout.CONFIG, to_yaml(settings))
    if hidden and hidden["hashes"]:
        with own_files.replacing(folder / layout.HASHES) as partial:
            partial.write_text(json.dumps(hidden))
    else:
        own_files.remove(folder, [layout.HASHES])


def read_hidden_fields(folder: Path) -> HiddenFields | None:
    with suppress(OSError, ValueError):
        return json.loads((folder / layout.HASHES).read_bytes())
    return None


def finished_identity(folder: Path) -> Identity:
    identity, hidden = read_record(folder)["identity"], read_hidden_fields(folder)
    return identity | {"hidden": hidden} if hidden else identity


def exported_files(folder: Path) -> list[str]:
    """Without any that the user has put beside them. An older run has no such list, and gives its exports whole."""
    exports = read_record(folder).get("exports", [])
    own = own_files.recorded_in(folder, exports)
    return own + sorted(set(exports).difference(name.partition("/")[0] for name in own))


def reopen(folder: Path) -> None:
    """Before a launch trains. A finished run's model and results are set aside, since new ones will follow."""
    record = read_record(folder)
    if record.get("finished"):
        names, copies = [*exported_files(folder), layout.MODEL, *layout.SUMMARIES], [layout.CONFIG, layout.BEST_MODEL]
        if kept := own_files.set_aside(folder, names, f"finished-at-{record.get('last_step', 'the-end')}", copies):
            log.info(f"The finished run's model and results are set aside in {kept}")
    own_files.remove(folder, layout.SUMMARIES)
    update_record(folder, finished=False)


def start_over(folder: Path) -> None:
    """The record moves last: until then, what is left still counts as a run's."""
    names = [*read_record(folder).get("exports", []), *layout.OWN_NAMES]
    if read_record(folder / layout.EVALUATION):
        names.insert(0, layout.EVALUATION)
    if read_record(folder).get("is_evaluation"):  # which may lie in a project that has a media/ or logs/ of its own
        names = [*sorted(own_files.recorded(folder) - {layout.RECORD}), layout.WRITTEN, layout.RECORD]
    if target := own_files.set_aside(folder, names, "run"):
        log.info(f"The old run is set aside in {target}")
