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

EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d+\.(\d+)\.accel-train")
MEDIA_FILE = re.compile(r"step-(\d{8,})\.(png|gif|ply|txt)")


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """A line that is still being written is passed over."""
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n") and line.strip())


class History:
    """Writes in the caller's thread, unlike `SummaryWriter`, so that a mark is exact and a full disk is an error."""

    def __init__(self, folder: Path, step: int, mark: HistoryMark | None, stored_records: Path | None) -> None:
        self._records_path, self._board = folder / layout.HISTORY, folder / layout.TENSORBOARD
        self._board.mkdir(exist_ok=True)
        mark = mark or {"records": 0, "events": {}}
        if stored_records:
            with replacing(self._records_path) as partial:
                shutil.copyfile(stored_records, partial)
        self._records = self._records_path.open("ab", buffering=0)
        self._records.truncate(min(mark["records"], self._records_path.stat().st_size))
        for path in (folder / layout.MEDIA).rglob("step-*"):
            if (match := MEDIA_FILE.fullmatch(path.name)) and (int(match[1]) > step or not step):
                path.unlink()

        found = {path.name: path.stat().st_size for path in self._event_files()}
        is_whole = all(found.get(name, -1) >= size for name, size in mark["events"].items())
        for name in found:
            if is_whole and name in mark["events"]:
                os.truncate(self._board / name, mark["events"][name])
            else:
                (self._board / name).unlink()
        # TensorBoard reads files in the order of their names.
        number = 1 + max((int(name.split(".")[4]) for name in found), default=0)
        self._events = RecordWriter(
            (self._board / f"events.out.tfevents.{int(time.time())}.{number:06d}.accel-train").open("wb")
        )
        self._write_event(Event(file_version="brain.Event:2"))
        if not is_whole:  # another disk or folder: draw the curves again
            for record in read_records(self._records_path):
                self._add_scalars(record["step"], record)

    def _event_files(self) -> list[Path]:
        return [path for path in self._board.iterdir() if EVENT_FILE.fullmatch(path.name)]

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        line = json.dumps(strict_json({"step": step, **metrics}), allow_nan=False).encode() + b"\n"
        while line:  # a disk that fills takes part of it, and refuses the rest
            line = line[self._records.write(line) :]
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
        events = {path.name: path.stat().st_size for path in self._event_files()}
        return {"records": self._records_path.stat().st_size, "events": events}

    def copy_records(self, mark: HistoryMark, target: Path) -> None:
        shutil.copyfile(self._records_path, target)
        with target.open("rb+") as file:
            file.truncate(mark["records"])

    def close(self) -> None:
        self._records.close()
        self._events.close()
