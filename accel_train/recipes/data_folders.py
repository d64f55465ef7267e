"""Search a folder of data without what runs have written into it: their predictions look just like data."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

SET_ASIDE = "set-aside"
FOLDERS_OF_A_RUN = ("checkpoints", "tensorboard", "logs", "media", "phases", SET_ASIDE, ".exports.partial")
"""Not `eval`: once a run has written there, it is a run folder itself, and until then it is the user's."""


def search(root: Path) -> list[Path]:
    """The files and folders at any depth and through links, except run folders. If `root` is one, all that its run did
    not write.
    """
    return sorted(folder / name for folder, names in walk(root) for name in names)


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """The same, a folder at a time, with the names in it."""
    top, entered = root.resolve(), set[Path]()
    for parent, folders, files in os.walk(root, followlinks=True):
        place, real = Path(parent), Path(parent).resolve()
        # Each folder counts once, or the same clip could be in two splits. One inside `root` has a name of its own.
        is_second_name = place != root and place.is_symlink() and (real.is_relative_to(top) or real in top.parents)
        if is_second_name or real in entered:
            folders.clear()
            continue
        entered.add(real)
        if place != root and is_run_folder(place):
            log.info(f"{place} is a run folder, so nothing in it is read as data.")
            folders.clear()
            continue
        written = _written_by_a_run(place)
        folders[:] = sorted(name for name in folders if name not in written)
        yield place, [name for name in (*folders, *files) if name not in written]


def is_run_folder(folder: Path) -> bool:
    return bool(_read_record(folder))


def _written_by_a_run(folder: Path) -> set[str]:
    if record := _read_record(folder):
        exports = record.get("exports", [])
        animated = [f"{name.removesuffix('.csv')}.bvh" for name in exports if name.endswith(".csv")]  # by `animate`
        return {*FOLDERS_OF_A_RUN, *exports, *animated}
    # --fresh sets the record aside too, and the next run's is written later.
    return {SET_ASIDE} if any(map(is_run_folder, folder.glob(f"{SET_ASIDE}/*"))) else set()


def _read_record(folder: Path) -> dict[str, Any]:
    """Empty where there is no run. Other tools write a run.json too."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) and {"run_id", "format_version"} <= record.keys() else {}
