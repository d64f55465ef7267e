"""Names, checksums and versions of files. Whatever replaces or deletes one is in `storage/own_files.py`."""

import errno
import hashlib
import itertools
import math
import os
import re
from pathlib import Path
from typing import Any

from accel_train.base.errors import UserError


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def sync(path: Path) -> None:
    """Force a file, or the entries of a folder, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network mounts flush only by themselves.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def strict_json(metrics: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity: they become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unused_path(path: Path) -> Path:
    candidates = itertools.chain([path], (path.with_name(f"{path.name}-{n}") for n in itertools.count(2)))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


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
