"""Keep two launches out of one folder.

A POSIX lock does that on most file systems: the kernel frees it when its owner dies, and loader workers do not inherit
it. Some have no locks, or only within each machine. So the owner also signs the lock file, and keeps changing it.
"""

import errno
import fcntl
import os
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from accel_train.base.errors import UserError
from accel_train.storage import layout

SECONDS_BETWEEN_BEATS, SECONDS_TO_WATCH, SECONDS_TO_SETTLE = 1.0, 12.0, 0.5
SIGNATURE_BYTES = 400
SIGNATURE = re.compile(r"(?P<owner>process (?P<pid>\d+) on (?P<host>\S+))\n(?P<space>\S+) (?P<began>\d+) \w+ ")

_held: dict[Path, "FolderLock"] = {}


class FolderTaken(UserError):
    """Another launch has the folder now, so this one must write nothing more there."""


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._in_use = f"{folder} is in use by another launch"
        self._folder = folder.resolve()
        self._path = self._folder / layout.LOCK
        self._signature = b""
        self._released = threading.Event()

    def acquire(self) -> None:
        # First, since closing any descriptor of the file would free the lock that this process has on it.
        if self._folder in _held or any(lock._is_at(self._path) for lock in _held.values()):  # noqa: SLF001
            raise UserError(f"{self._in_use} in this process. Close that generator first, or choose another --out.")
        if owner := _living_owner(self._path):
            raise self._refusal(owner)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._lock_and_sign()
        except BaseException:
            os.close(self._descriptor)
            raise
        _held[self._folder] = self
        self._heart = threading.Thread(target=self._beat, name="folder lock", daemon=True)
        self._heart.start()

    def _lock_and_sign(self) -> None:
        has_locks = True
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._refusal(self._owner()) from None
            has_locks = False
        began = round(psutil.Process().create_time() - psutil.boot_time())
        text = f"process {os.getpid()} on {socket.gethostname()}\n{_process_space()} {began} {uuid.uuid4().hex} "
        with suppress(OSError):  # a full disk must not keep a run from saying that it is finished
            self._write(text.encode().ljust(SIGNATURE_BYTES), 0)
            self._signature = text.encode()
        if not has_locks:  # of two launches that come at once, the one that signs last stays
            time.sleep(SECONDS_TO_SETTLE)
            if self.is_taken():
                raise self._refusal(self._owner())

    def _refusal(self, owner: str) -> UserError:
        return UserError(f"{self._in_use} ({owner}). Stop that one, or choose another --out.")

    def _owner(self) -> str:
        return os.pread(self._descriptor, SIGNATURE_BYTES, 0).decode(errors="replace").partition("\n")[0].strip()

    def _write(self, content: bytes, offset: int) -> None:
        os.pwrite(self._descriptor, content, offset)
        with suppress(OSError):
            os.fsync(self._descriptor)  # so that other machines see it

    def _beat(self) -> None:
        while not self._released.wait(SECONDS_BETWEEN_BEATS):
            with suppress(OSError):
                if self._is_signed():
                    self._write(b"%20d" % time.time_ns(), SIGNATURE_BYTES)

    def _is_signed(self) -> bool:
        return os.pread(self._descriptor, len(self._signature), 0) == self._signature

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def is_taken(self) -> bool:
        """Whether another launch has locked a folder of this name: a new one, or this one while we stood still."""
        return self._path.exists() and not (self._is_at(self._path) and self._is_signed())

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        del _held[self._folder]
        with suppress(OSError):
            if self._signature and self._is_signed():  # the next launch need not watch for beats
                os.pwrite(self._descriptor, b" " * SIGNATURE_BYTES, 0)
        os.close(self._descriptor)


def taken_folder(path: Path) -> Path | None:
    """The outermost folder around `path` that this process had locked, and that another launch has now."""
    path = path.parent.resolve() / path.name
    taken = [folder for folder, lock in list(_held.items()) if path.is_relative_to(folder) and lock.is_taken()]
    return min(taken, default=None)


def require_not_taken(path: Path) -> None:
    if folder := taken_folder(path):
        raise FolderTaken(
            f"The run folder {folder} was moved or deleted while the run trained, and another run has it."
        )


def _living_owner(path: Path) -> str | None:
    """Who has signed the lock file, if that launch shows signs of life."""
    first = _read(path)
    signed = SIGNATURE.match(first.decode(errors="replace"))
    if signed is None:
        return None
    if (signed["host"], signed["space"]) == (socket.gethostname(), _process_space()):
        return signed["owner"] if _is_running(int(signed["pid"]), int(signed["began"])) else None
    deadline = time.monotonic() + SECONDS_TO_WATCH
    while time.monotonic() < deadline:
        time.sleep(SECONDS_BETWEEN_BEATS / 4)
        if (now := _read(path)) != first:  # no clock is compared, since two machines may disagree on the time
            return signed["owner"] if SIGNATURE.match(now.decode(errors="replace")) else None
    return None


def _read(path: Path) -> bytes:
    """Opened anew each time, which makes a network file system ask its server."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(2 * SIGNATURE_BYTES)
    return b""


def _process_space() -> str:
    """Containers may share a host name, and still not see each other's processes."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return "-"


def _is_running(pid: int, began: int) -> bool:
    try:
        process = psutil.Process(pid)
        is_same = abs(process.create_time() - psutil.boot_time() - began) <= 2
        return is_same and pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
