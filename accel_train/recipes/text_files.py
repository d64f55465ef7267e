"""Text files: UTF-8, with or without a byte order mark."""

import re
import shlex
from pathlib import Path
from typing import Literal

from accel_train import UserError

WIDE_ENCODINGS = {
    "UTF-32": rb"\xff\xfe\x00\x00|\x00\x00\xfe\xff",
    "UTF-16": rb"\xff\xfe|\xfe\xff",
    "UTF-16LE": rb"(?:[^\x00]\x00){4}",
    "UTF-16BE": rb"(?:\x00[^\x00]){4}",
}
"""How their files begin. Such a file is refused by that name, since no parser's complaint would lead to the cause."""

StrayBytes = Literal["strict", "backslashreplace", "surrogateescape"]


def read_bytes(path: Path, most_mib: int, what: str) -> bytes:
    """`what` is the kind of file, for the error."""
    try:
        if path.stat().st_size > most_mib * 2**20:
            raise UserError(f"{path} is over {most_mib:,} MiB, the limit for {what}. Give a smaller one.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give the path of {what}.") from None


def read_text(path: Path, most_mib: int, what: str, errors: StrayBytes = "backslashreplace") -> str:
    """By default a byte that is not UTF-8 is spelt out: that keeps names apart, can be printed, and is no number.

    A list of file names takes `surrogateescape`, which is how Python spells such a byte in a name on the disk.
    """
    raw = read_bytes(path, most_mib, what)
    for encoding, start in WIDE_ENCODINGS.items():
        if re.match(start, raw):
            raise UserError(f"{path} is {encoding}, and must be UTF-8. Convert it: {iconv_command(path, encoding)}")
    try:
        return raw.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None


def not_utf8(path: Path, error: UnicodeDecodeError) -> UserError:
    if b"\0" in error.object:  # no conversion would help
        return UserError(f"{path} is not text: it has zero bytes. Is it compressed, or another file than was meant?")
    line = error.object.count(b"\n", 0, error.start) + 1
    byte = error.start - error.object.rfind(b"\n", 0, error.start)
    return UserError(
        f"{path} is not UTF-8 at line {line}, byte {byte} (0x{error.object[error.start]:02x}: {error.reason}). "
        f"Convert it from its encoding, as in `{iconv_command(path, 'WINDOWS-1252')}`, or drop stray bytes with "
        f"`{iconv_command(path, 'UTF-8', '-c')}`."
    )


def iconv_command(path: Path, encoding: str, *options: str) -> str:
    """For a shell: it writes a UTF-8 copy beside the file."""
    source, copy = (shlex.quote(str(file)) for file in (path, path.with_name(f"{path.stem}-utf8{path.suffix}")))
    return " ".join(["iconv", *options, "-f", encoding, "-t", "UTF-8", "<", source, ">", copy])
