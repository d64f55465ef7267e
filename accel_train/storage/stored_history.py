"""A checkpoint's copy of `metrics.jsonl`, at a cost that does not grow with the run.

All but the end of it lies in parts of a fixed size. A part never changes, so the next checkpoint links to it.
"""

import hashlib
import itertools
import logging
import os
from contextlib import suppress
from pathlib import Path

from accel_train.storage import layout, own_files
from accel_train.storage.checkpoints import HISTORY_PART, read_checksums

log = logging.getLogger(__name__)
PART_BYTES = 4 * 2**20


def store_history(records: int, length: int, folder: Path, previous: Path | None) -> dict[str, str]:
    """Put the first `length` bytes of the open file `records` into `folder`. Returns the checksums of linked parts."""
    count, linked = length // PART_BYTES, {}
    earlier = {}
    with suppress(OSError):
        earlier = read_checksums(previous) if previous and count else {}
    for number in range(count):
        name = f"metrics-{number:05d}.part"
        if previous and name in earlier:
            with suppress(OSError):  # a file system without links
                os.link(previous / name, folder / name)
                linked[name] = earlier[name]
        if name not in linked:
            (folder / name).write_bytes(os.pread(records, PART_BYTES, number * PART_BYTES))
    (folder / layout.HISTORY).write_bytes(os.pread(records, length % PART_BYTES, count * PART_BYTES))
    return linked


def restore_history(checkpoint: Path, target: Path) -> bool:
    """Write the checkpoint's history to `target`, and return whether all its parts are whole."""
    parts = {name: checksum for name, checksum in read_checksums(checkpoint).items() if HISTORY_PART.fullmatch(name)}
    sources: list[tuple[Path, int]] = []
    is_whole, is_cut = True, False
    for number, (name, checksum) in enumerate(parts.items()):
        places = [(checkpoint / name, 0), (target, number * PART_BYTES)]  # the run's own file may still have it
        source = next((place for place in places if hashlib.sha256(_read(*place)).hexdigest() == checksum), None)
        is_whole &= source == places[0]
        if source:
            sources.append(source)
        else:
            log.warning(f"{checkpoint / name} is damaged, so the curves up to its end are lost.")
            sources, is_cut = [], True
    with own_files.replacing(target) as partial, partial.open("wb") as file:
        for data in itertools.chain(itertools.starmap(_read, sources), [(checkpoint / layout.HISTORY).read_bytes()]):
            file.write(data.partition(b"\n")[2] if is_cut else data)
            is_cut = False
    return is_whole


def _read(path: Path, start: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return os.pread(file.fileno(), PART_BYTES, start)
    return b""
