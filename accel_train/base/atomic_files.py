"""Writing files so that a crash leaves either the old one or the new one, and reading versioned ones."""

import errno
import hashlib
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_train.base.errors import UserError


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """An empty folder on the same disk, under a fixed name, so that what a kill leaves behind goes next time."""
    folder = partial_path(beside)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def sync(path: Path) -> None:
    """Force a file, or the entries of a folder, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (
            errno.EINVAL,
            errno.ENOTSUP,
            errno.ENOSYS,
        ):  # some network mounts flush only by themselves
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole."""
    with scratch_folder(path) as folder:  # a folder, to catch the temporary files of whoever writes
        partial = folder / path.name
        yield partial
        sync(partial)
        partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def strict_json(metrics: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity: they become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unused_path(path: Path) -> Path:
    candidates = itertools.chain([path], (path.with_name(f"{path.name}-{n}") for n in itertools.count(2)))
    return next(candidate for candidate in candidates if not candidate.exists())


def file_name(text: str) -> str:
    """A user's name for something, as one harmless part of a path."""
    return re.sub(r"[^\w.-]+", "_", text).lstrip(".")[:120] or "_"


class FileNames:
    """Paths for users' names, which stay apart although `site A` and `site_A` have the same `file_name`."""

    def __init__(self, separator: str = "/") -> None:
        self._separator = separator
        self._given: dict[str, Path] = {}

    def of(self, name: str) -> Path:
        if name not in self._given:
            path, taken = (
                Path(*map(file_name, name.replace("/", self._separator).split("/"))),
                set(self._given.values()),
            )
            candidates = itertools.chain([path], (path.with_name(f"{path.name}-{n}") for n in itertools.count(2)))
            self._given[name] = next(candidate for candidate in candidates if candidate not in taken)
        return self._given[name]


def check_format(path: Path, version: Any, newest: int) -> None:
    if not str(version).isdecimal() or int(version) > newest:
        raise UserError(
            f"{path} has format version {version}, and this accel-train reads up to {newest}. Upgrade accel-train."
        )
