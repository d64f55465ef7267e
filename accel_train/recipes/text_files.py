"""Text files as editors save them."""

import json
import logging
from pathlib import Path

from bs4 import UnicodeDammit

from accel_train import UserError

log = logging.getLogger(__name__)


def read_bytes(path: Path, most_mib: int, what: str) -> bytes:
    """`what` is the kind of file, for the error."""
    try:
        if path.stat().st_size > most_mib * 2**20:
            raise UserError(f"{path} is over {most_mib:,} MiB, the limit for {what}. Give a smaller one.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give the path of {what}.") from None


def read_text(path: Path, most_mib: int, what: str) -> str:
    """In any Unicode encoding, or else in Windows-1252."""
    raw = read_bytes(path, most_mib, what)
    decoded = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), "windows-1252", "latin-1"])
    if not (decoded.original_encoding or "utf").startswith("utf"):
        log.info(f"{path} is not UTF-8, so it is read as Windows-1252.")
    return decoded.unicode_markup or ""
