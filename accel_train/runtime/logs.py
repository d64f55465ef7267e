"""Where log lines go: a file for each process, and the main process's to the terminal."""

import logging
import sys
from contextlib import suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from tqdm import tqdm

from accel_train.base.errors import ONCE
from accel_train.config.privacy import without_credentials
from accel_train.config.schema import Config


class _FirstTimeOnly(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if ONCE.keys().isdisjoint(vars(record)):
            return True
        is_new = record.getMessage() not in self._said
        self._said.add(record.getMessage())
        return is_new


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = record.getMessage()
        stream = sys.stderr if is_warning else sys.stdout
        if stream is None:  # closed before Python started
            return
        text = f"Warning: {text}" if is_warning and not text.startswith("Notice") else text
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with suppress(OSError, ValueError):  # a launcher that died took the pipe with it; the run must still save
            tqdm.write(text.encode(encoding, "replace").decode(encoding), file=stream)
            stream.flush()


class _File(logging.FileHandler):
    def __init__(self, path: Path, credentials: list[str]) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self._credentials = credentials

    def format(self, record: logging.LogRecord) -> str:
        """An error may quote the URL or the header that it failed on."""
        text = super().format(record)
        return without_credentials(text, self._credentials) if record.levelno > logging.DEBUG else text

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by whatever writes next."""


_open: list["Logs"] = []
"""Those of every open launch of this process. The last one gets the lines."""
_LOGGER = logging.getLogger("accel_train")
_callers_setup: list[Any] = []


class Logs:
    """Takes what is logged under `accel_train`. Lines wait in memory until the run's folder is known to be ours."""

    def __init__(self, config: Config, rank: int, credentials: list[str]) -> None:
        self._rank, self.credentials = rank, credentials
        self._waiting = MemoryHandler(capacity=10_000, flushLevel=logging.CRITICAL + 1)
        self._handlers: list[logging.Handler] = [self._waiting]
        if rank == 0:
            self._handlers.append(_Terminal(config.log.level.upper()))
            self._handlers[1].addFilter(_FirstTimeOnly())

    def __enter__(self) -> "Logs":
        if not _open:
            _callers_setup[:] = _LOGGER.level, _LOGGER.propagate, _LOGGER.handlers
            _LOGGER.setLevel(logging.DEBUG)
            _LOGGER.propagate = False
        _open.append(self)
        self.take_lines()
        return self

    def take_lines(self) -> None:
        """After another run had its turn."""
        if _open[-1] is not self:
            _open.sort(key=lambda other: other is self)
        _LOGGER.handlers = self._handlers

    @property
    def file(self) -> Any:
        """The open log file, once there is one."""
        return getattr(self._handlers[0], "stream", None)

    def write_to(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        file = _File(folder / f"process-{self._rank}.log", self.credentials)
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        file.addFilter(_FirstTimeOnly())
        self._waiting.setTarget(file)
        self._waiting.flush()
        self._handlers[0] = file

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(file := self._handlers[0], _File):
            failure = (type(error), error, error.__traceback__) if isinstance(error, Exception) else None
            file.handle(_LOGGER.makeRecord("accel_train", logging.ERROR, "", 0, "%s", (error,), failure))
        _open.remove(self)
        if _open:
            _open[-1].take_lines()
        else:
            level, _LOGGER.propagate, _LOGGER.handlers = _callers_setup
            _LOGGER.setLevel(level)
        with suppress(OSError):
            self._handlers[0].close()
