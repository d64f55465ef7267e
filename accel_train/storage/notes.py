"""What a launch did in the first steps after a checkpoint. It lies beside that checkpoint, outside its checksums."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from accel_train.storage import own_files
from accel_train.storage.records import Fingerprint, Manifest

NOTE_FORMAT = 1
NOTE_NAME = re.compile(r"note-(\d{8,})\.json")


class TensorNote(TypedDict):
    bits: int
    """A fingerprint of all values."""
    values: list[float]
    """A few of them, for where rounding may differ."""


class StepNote(TypedDict):
    step: int
    """As the logs count it."""
    batches: list[Fingerprint]
    """Each micro-batch of the global batch, as it was loaded."""
    rates: dict[str, float]
    terms: dict[str, float]
    gradient_norm: float
    before: dict[str, list[float]]
    """The few values of each weight before the update."""
    weights: dict[str, TensorNote]
    buffers: dict[str, TensorNote]
    ema: dict[str, TensorNote]
    is_coupled: bool
    """Whether the step changed state that depends on which micro-batches a process has taken."""


class Note(TypedDict):
    format_version: int
    checkpoint: str
    """The `id` in its manifest: a later launch may write another checkpoint of the same step."""
    processes: int
    threads: int
    is_sharded: bool
    stream_layout: list[int]
    steps: list[StepNote]


def note_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name.replace('step-', 'note-')}.json")


def _parsed(path: Path) -> Note | None:
    with suppress(OSError, ValueError):
        note = json.loads(path.read_bytes())
        if (
            isinstance(note, dict)
            and note.get("format_version") == NOTE_FORMAT
            and note.keys() >= {*Note.__annotations__}
        ):
            return note  # type: ignore[return-value]
    return None


def is_note(path: Path) -> bool:
    return _parsed(path) is not None


def read_note(checkpoint: Path, manifest: Manifest) -> Note | None:
    note = _parsed(note_path(checkpoint))
    return note if note and note["steps"] and note["checkpoint"] == manifest.get("id") else None


def write_note(checkpoint: Path, content: bytes) -> None:
    with own_files.creating(note_path(checkpoint), is_ours=is_note) as partial:
        partial.write_bytes(content)


def notes_in(folder: Path) -> dict[int, Path]:
    """By step. `folder` holds the checkpoints."""
    return {int(match[1]): path for path in folder.glob("note-*") if (match := NOTE_NAME.fullmatch(path.name))}
