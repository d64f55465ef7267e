"""The one module that deletes, replaces or moves files, on the disk and on the mirror.

It deletes and replaces only what is on record as the run's own. Anything else stays, or moves to `set-aside/`.

- A run folder lists its files in `.written`, each before it is written.
- A checkpoint lists its own files, beside the id of its run. A report and a checkpoint's note say what they are.
- A scratch folder, `.NAME.partial`, is ours whole, while NAME is being written.
"""

import errno
import json
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accel_train.base.files import partial_path, sync, unused_path
from accel_train.storage import layout
from accel_train.storage.folder_lock import require_not_taken

log = logging.getLogger(__name__)


# The record


def recorded(folder: Path) -> set[str]:
    """The files that the run has written and still has, as paths from its folder."""
    try:
        lines = (folder / layout.WRITTEN).read_bytes().splitlines()
    except FileNotFoundError:
        return _files_of_the_layout(folder) if (folder / layout.RECORD).exists() else set()
    names: set[str] = set()
    for line in lines:
        with suppress(ValueError, TypeError):  # cut short by a full disk
            name = json.loads(line[1:])
            if line.startswith(b"-"):
                names.discard(name)
            elif not Path(name).is_absolute() and ".." not in Path(name).parts:
                names.add(name)
    return names


def recorded_in(folder: Path, names: Collection[str]) -> list[str]:
    """Those that have one of these names, or lie in a folder that has."""
    return sorted(name for name in recorded(folder) if name.partition("/")[0] in names)


def _files_of_the_layout(folder: Path) -> set[str]:
    """What counts as recorded in a run from before there was a record."""
    names = {name for name in (*layout.OUTCOME, layout.CONFIG, layout.RECORD) if (folder / name).is_file()}
    for inner, pattern in layout.FILES_IN.items():
        files = (path for path in (folder / inner).rglob("*") if pattern.fullmatch(path.name))
        names.update(path.relative_to(folder).as_posix() for path in files)
    return names


def _note(folder: Path, sign: str, names: Iterable[str]) -> None:
    entries = [] if (folder / layout.WRITTEN).exists() else [("+", name) for name in sorted(recorded(folder))]
    entries += [(sign, name) for name in names]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / layout.WRITTEN).open("a") as file:
        file.write("".join(f"\n{sign}{json.dumps(name)}" for sign, name in entries))


def claim(folder: Path, paths: Iterable[Path]) -> None:
    """Record files that the run is about to write. Somebody else's file of such a name is set aside."""
    require_not_taken(folder / layout.WRITTEN)
    names = [path.relative_to(folder).as_posix() for path in paths]
    present = {name for name in names if os.path.lexists(folder / name)}
    own = present.intersection([layout.RECORD])
    if present != own:
        own = present & recorded(folder)
    if kept := set_aside(folder, sorted(present - own), "in-the-way"):
        log.warning(f"The run needs the name of {folder / min(present - own)}, which is not its own. It is in {kept}.")
    if new := [name for name in names if name not in own]:
        _note(folder, "+", new)


# Scratch folders


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """An empty folder on the same disk, under a fixed name, so that what a kill leaves behind goes next time."""
    discard_scratch(beside)
    partial_path(beside).mkdir(parents=True)
    try:
        yield partial_path(beside)
    finally:
        discard_scratch(beside)


def discard_scratch(beside: Path, name: str = "") -> None:
    """The scratch folder of this path, or one file in it."""
    require_not_taken(beside)
    if name:
        (partial_path(beside) / name).unlink(missing_ok=True)
    else:
        shutil.rmtree(partial_path(beside), ignore_errors=True)


def put_in_place(scratch: Path, path: Path) -> None:
    """Give a finished file or folder its name, which must be free."""
    require_not_taken(path)
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, f"{path} exists already", str(path))
    scratch.rename(path)


def try_file_system(scratch: Path, name: str) -> None:
    """Do once all that a checkpoint needs of the file system, which leaves a folder of this name."""
    with creating(scratch / "first" / "file") as partial:
        partial.write_text("probe")
    os.truncate(scratch / "first" / "file", 0)
    put_in_place(scratch / "first", scratch / name)


# Writing. A crash leaves either the old file or the new one.


@contextmanager
def creating(path: Path, is_ours: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """A path to write to, which becomes `path` once it is whole. For a new name, or a file that says it is ours."""
    with scratch_folder(path) as scratch:  # a folder, to catch the temporary files of whoever writes
        yield scratch / path.name
        sync(scratch / path.name)
        if os.path.lexists(path) and is_ours(path):
            (scratch / path.name).replace(path)
        else:
            put_in_place(scratch / path.name, path)


@contextmanager
def replacing(path: Path, folder: Path | None = None) -> Iterator[Path]:
    """As `creating`, for a file of the run in `folder`, which by default is the one that the file lies in."""
    with creating(path, is_ours=lambda _: True) as partial:
        yield partial
        claim(folder or path.parent, [path])


def write_text(path: Path, text: str, folder: Path | None = None) -> None:
    with replacing(path, folder) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def move_in(folder: Path, scratch: Path, target: Path) -> None:
    """Move a finished file, or each file of a finished folder, to `target`. Other files there stay."""
    sources = [scratch, *sorted(scratch.rglob("*"))] if _is_folder(scratch) else [scratch]
    places = {source: target / source.relative_to(scratch) for source in sources}
    files = {source: place for source, place in places.items() if not _is_folder(source)}
    folders = [place for source, place in places.items() if source not in files]
    set_aside(folder, [str(place.relative_to(folder)) for place in folders if place.is_file()], "in-the-way")
    claim(folder, files.values())
    for place in (target.parent, *folders):
        place.mkdir(parents=True, exist_ok=True)
    for source, place in files.items():
        source.replace(place)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def cut_back(folder: Path, path: Path, size: int) -> None:
    """Shorten a file that the run appends to, or begin it."""
    claim(folder, [path])
    with path.open("ab") as file:
        file.truncate(min(size, file.tell()))


# Removing


def remove(folder: Path, names: Iterable[str]) -> None:
    """Delete those of the files that are the run's own."""
    require_not_taken(folder / layout.WRITTEN)
    present = {name for name in names if os.path.lexists(folder / name) and not _is_folder(folder / name)}
    if present and (own := sorted(present & recorded(folder))):
        for name in own:
            (folder / name).unlink()
        _note(folder, "-", own)


def set_aside(folder: Path, names: Iterable[str], label: str, copies: Iterable[str] = ()) -> Path | None:
    """Move what exists of `names` into `set-aside/`, in this order, beside copies of the files in `copies`."""
    present = [name for name in dict.fromkeys(names) if os.path.lexists(folder / name)]
    if not present:
        return None
    require_not_taken(folder / layout.WRITTEN)
    target, own = unused_path(folder / layout.SET_ASIDE / label), recorded(folder)
    target.mkdir(parents=True)
    for name in copies:
        if (folder / name).is_file():
            shutil.copyfile(folder / name, target / name)
    for name in present:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(target / name)
        _remove_empty_parents(folder, name)
    if (folder / layout.WRITTEN).exists():
        _note(folder, "-", sorted(name for name in own if not os.path.lexists(folder / name)))
    return target


def _remove_empty_parents(folder: Path, name: str) -> None:
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def mark_as_damaged(path: Path) -> Path:
    require_not_taken(path)
    return path.rename(unused_path(path.with_name(f"damaged-{path.name}")))


def remove_checkpoint(path: Path, files: Collection[str]) -> None:
    """`files` are those that it lists. Any other, like a video that was rendered there, is set aside."""
    folder = path.parents[1]
    others = [file for file in path.rglob("*") if not _is_folder(file) and str(file.relative_to(path)) not in files]
    if kept := set_aside(folder, [str(file.relative_to(folder)) for file in others], f"from-{path.name}"):
        log.info(f"{path} is thinned out. The files that were put into it are in {kept}.")
    discard_scratch(path)
    path.rename(partial_path(path))  # a kill in mid-deletion must not leave what looks like a damaged checkpoint
    discard_scratch(path)


def remove_marked(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """A file that says itself that it is ours."""
    require_not_taken(path)
    if is_ours(path):
        path.unlink(missing_ok=True)


def remove_unused_folder(folder: Path) -> None:
    """One that a launch has made and locked, and was then refused."""
    if folder.is_dir() and os.listdir(folder) == [layout.LOCK]:
        (folder / layout.LOCK).unlink()
        folder.rmdir()


# On a mirror, which is an fsspec file system


def remove_mirrored(file_system: Any, folder: str, files: Iterable[str]) -> None:
    """Delete, in this order, the files that a mirrored checkpoint of this run lists, or its notes."""
    present = set(file_system.find(folder))
    for path in (f"{folder}/{name}" for name in files):
        if path in present:
            file_system.rm_file(path)
    _remove_if_empty(file_system, folder)


def set_aside_mirrored(file_system: Any, moves: dict[str, str]) -> None:
    for source, target in moves.items():
        copy_mirrored(file_system, source, target)
        file_system.rm_file(source)
    for folder in {source.rpartition("/")[0] for source in moves}:
        _remove_if_empty(file_system, folder)


def copy_mirrored(file_system: Any, source: str, target: str) -> None:
    """To a new name. Within the server, if that can copy."""
    try:
        file_system.cp_file(source, target)
    except NotImplementedError:
        with file_system.open(source, "rb") as original, file_system.open(target, "wb") as copy:
            shutil.copyfileobj(original, copy, 2**22)


def _remove_if_empty(file_system: Any, folder: str) -> None:
    """Where folders are real."""
    if "/" in folder and file_system.isdir(folder) and not file_system.ls(folder):
        with suppress(OSError, NotImplementedError):
            file_system.rmdir(folder)
