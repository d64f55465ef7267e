"""`metrics.jsonl` and TensorBoard's files. Both only grow, so a resume cuts them back to a checkpoint's mark."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from accel_train.base.files import strict_json
from accel_train.storage import layout, own_files
from accel_train.storage.folder_lock import taken_folder
from accel_train.storage.layout import EVENT_FILE, MEDIA_FILE
from accel_train.storage.records import HistoryMark
from accel_train.storage.stored_history import restore_history, store_history


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """A line that is still being written is passed over."""
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n") and line.strip())


class History:
    """Writes in the caller's thread, unlike `SummaryWriter`, so that a mark is exact and a full disk is an error."""

    def __init__(self, folder: Path, step: int, mark: HistoryMark | None, checkpoint: Path | None) -> None:
        self._folder, self._records_path, self._board = folder, folder / layout.HISTORY, folder / layout.TENSORBOARD
        mark = mark or {"records": 0, "events": {}}
        self.previous = checkpoint if checkpoint and restore_history(checkpoint, self._records_path) else None
        """The latest checkpoint whose history is the start of this one."""
        if not mark["records"]:  # a new file, which a launch that only stood still cannot write to
            own_files.remove(folder, [layout.HISTORY])
        own_files.cut_back(folder, self._records_path, mark["records"])
        self._records = self._records_path.open("ab+", buffering=0)
        pictures = {
            name: MEDIA_FILE.fullmatch(Path(name).name) for name in own_files.recorded_in(folder, [layout.MEDIA])
        }
        own_files.remove(
            folder, [name for name, match in pictures.items() if match and (int(match[1]) > step or not step)]
        )
        self._open_events(mark["events"])

    def _open_events(self, sizes: Mapping[str, int]) -> None:
        if not own_files.recorded_in(self._folder, [layout.TENSORBOARD]):  # the list is lost, so they are set aside
            own_files.claim(self._folder, [path for path in self._event_files() if path.name in sizes])
        self._board.mkdir(parents=True, exist_ok=True)
        found = {path.name: path.stat().st_size for path in self._event_files()}
        is_whole = all(found.get(name, -1) >= size for name, size in sizes.items())
        for name in found:
            if is_whole and name in sizes:
                own_files.cut_back(self._folder, self._board / name, sizes[name])
            else:
                own_files.remove(self._folder, [f"{layout.TENSORBOARD}/{name}"])
        # TensorBoard reads files in the order of their names.
        number = 1 + max((int(name.split(".")[4]) for name in found), default=0)
        second = max([int(time.time()), *(int(name.split(".")[3]) for name in found)])  # this clock may be behind
        self._events_path = self._board / f"events.out.tfevents.{second}.{number:06d}.accel-train"
        own_files.claim(self._folder, [self._events_path])
        self._events = RecordWriter(self._events_path.open("wb"))
        self._write_event(Event(file_version="brain.Event:2"))
        if not is_whole:  # another disk or folder: draw the curves again
            for record in read_records(self._records_path):
                self._add_scalars(record["step"], record)

    def _event_files(self) -> list[Path]:
        return [path for path in self._board.glob("*") if EVENT_FILE.fullmatch(path.name)]

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        line = json.dumps(strict_json({"step": step, **metrics}), allow_nan=False).encode() + b"\n"
        length = self._records.seek(0, os.SEEK_END)
        try:
            while line:  # a disk that fills takes part of it, and refuses the rest
                line = line[self._records.write(line) :]
        except OSError:
            own_files.cut_back(self._folder, self._records_path, length)
            raise
        self._add_scalars(step, metrics)

    def _add_scalars(self, step: int, metrics: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float) and name != "step"}
        self.add_summary(step, Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in numbers.items()]))

    def add_summary(self, step: int, summary: Any) -> None:
        self._write_event(Event(step=step, summary=summary))

    def _write_event(self, event: Any) -> None:
        if taken_folder(self._events_path):
            return
        event.wall_time = time.time()
        self._events.write(event.SerializeToString())
        self._events.flush()

    def mark(self) -> HistoryMark:
        """How far the files have grown. One that someone has deleted meanwhile is written again."""
        if taken_folder(self._records_path):  # the files of these names are another run's
            return {"records": os.fstat(self._records.fileno()).st_size, "events": {self._events_path.name: 0}}
        if not self._records_path.exists():
            with own_files.replacing(self._records_path) as partial, partial.open("wb") as file:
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
