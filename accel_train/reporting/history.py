"""`metrics.jsonl` and TensorBoard's files. Both only grow, so a resume cuts them back to a checkpoint's mark."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from accel_train.base.atomic_files import replacing, strict_json
from accel_train.storage import layout
from accel_train.storage.records import HistoryMark
from accel_train.storage.stored_history import restore_history, store_history

EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d+\.(\d+)\.accel-train")
MEDIA_FILE = re.compile(r"step-(\d{8,})\.(png|gif|ply|txt)")


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """A line that is still being written is passed over."""
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n") and line.strip())


class History:
    """Writes in the caller's thread, unlike `SummaryWriter`, so that a mark is exact and a full disk is an error."""

    def __init__(self, folder: Path, step: int, mark: HistoryMark | None, checkpoint: Path | None) -> None:
        self._records_path, self._board = folder / layout.HISTORY, folder / layout.TENSORBOARD
        mark = mark or {"records": 0, "events": {}}
        self.previous = checkpoint if checkpoint and restore_history(checkpoint, self._records_path) else None
        """The latest checkpoint whose history is the start of this one."""
        self._records = self._records_path.open("ab+", buffering=0)
        self._records.truncate(min(mark["records"], self._records_path.stat().st_size))
        for path in (folder / layout.MEDIA).rglob("step-*"):
            if (match := MEDIA_FILE.fullmatch(path.name)) and (int(match[1]) > step or not step):
                path.unlink()
        self._open_events(mark["events"])

    def _open_events(self, sizes: Mapping[str, int]) -> None:
        self._board.mkdir(parents=True, exist_ok=True)
        found = {path.name: path.stat().st_size for path in self._event_files()}
        is_whole = all(found.get(name, -1) >= size for name, size in sizes.items())
        for name in found:
            if is_whole and name in sizes:
                os.truncate(self._board / name, sizes[name])
            else:
                (self._board / name).unlink()
        # TensorBoard reads files in the order of their names.
        number = 1 + max((int(name.split(".")[4]) for name in found), default=0)
        self._events_path = self._board / f"events.out.tfevents.{int(time.time())}.{number:06d}.accel-train"
        self._events = RecordWriter(self._events_path.open("wb"))
        self._write_event(Event(file_version="brain.Event:2"))
        if not is_whole:  # another disk or folder: draw the curves again
            for record in read_records(self._records_path):
                self._add_scalars(record["step"], record)

    def _event_files(self) -> list[Path]:
        return [path for path in self._board.iterdir() if EVENT_FILE.fullmatch(path.name)]

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        line = json.dumps(strict_json({"step": step, **metrics}), allow_nan=False).encode() + b"\n"
        length = self._records.seek(0, os.SEEK_END)
        try:
            while line:  # a disk that fills takes part of it, and refuses the rest
                line = line[self._records.write(line) :]
        except OSError:
            self._records.truncate(length)
            raise
        self._add_scalars(step, metrics)

    def _add_scalars(self, step: int, metrics: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float) and name != "step"}
        self.add_summary(step, Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in numbers.items()]))

    def add_summary(self, step: int, summary: Any) -> None:
        self._write_event(Event(step=step, summary=summary))

    def _write_event(self, event: Any) -> None:
        event.wall_time = time.time()
        self._events.write(event.SerializeToString())
        self._events.flush()

    def mark(self) -> HistoryMark:
        """How far the files have grown. One that someone has deleted meanwhile is written again."""
        if not self._records_path.exists():
            with replacing(self._records_path) as partial, partial.open("wb") as file:
                self._records.seek(0)
                shutil.copyfileobj(self._records, file)
            self._records.close()
            self._records = self._records_path.open("ab+", buffering=0)
        if not self._events_path.exists():
            self._events.close()
            self._open_events({self._events_path.name: 0})
        events = {path.name: path.stat().st_size for path in self._event_files()}
        return {"records": self._records_path.stat().st_size, "events": events}

    def store(self, mark: HistoryMark, folder: Path) -> dict[str, str]:
        """Put the records up to the mark into a checkpoint's folder, and return the checksums known already."""
        return store_history(self._records.fileno(), mark["records"], folder, self.previous)

    def close(self) -> None:
        self._records.close()
        self._events.close()
