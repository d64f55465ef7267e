"""torch's pickles, held to what loads again without running code."""

import argparse
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from accelerate.utils import patch_environment

from accel_train.base.errors import UserError

_SCALAR, _ARRAY = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
HARMLESS: list[Any] = [
    *(argparse.Namespace, np.ndarray, np.dtype, _SCALAR, _ARRAY),
    *((_SCALAR, "numpy.core.multiarray.scalar"), (_ARRAY, "numpy.core.multiarray._reconstruct")),  # NumPy 1's names
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSUO"),
]
"""Plain data that training scripts often save beside their tensors."""
PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


@contextmanager
def harmless_allowed() -> Iterator[None]:
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([item for item in HARMLESS if item not in allowed]):
        yield


@contextmanager
def refusing_code(path: Path) -> Iterator[None]:
    """Within it, every `torch.load` takes plain data only, also one that asks for more, as Accelerate's does."""
    try:
        with (
            harmless_allowed(),
            patch_environment(TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0"),
        ):
            yield
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds pickled objects, and loading them could run code. No run writes such.") from None


def load_pickle(path: Path) -> Any:
    with refusing_code(path):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def write_pickle(value: Any, path: Path) -> None:
    with path.open("wb") as file, disk_errors_shown():
        torch.save(value, file)


@contextmanager
def disk_errors_shown() -> Iterator[None]:
    """torch hides a full disk behind "unexpected pos"."""
    try:
        yield
    except RuntimeError as error:
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def require_plain(saved: Path | BinaryIO, owner: str) -> None:
    """Refuse what `torch.save` has written, if it could not be loaded here."""
    with harmless_allowed():
        if found := torch.serialization.get_unsafe_globals_in_checkpoint(saved):
            raise not_plain(owner, f"holds a {found[0]}")


def not_plain(owner: str, what: str) -> UserError:
    return UserError(
        f"{owner} {what}, which only unpickling could load again. "
        "Keep tensors, arrays, numbers and strings, in lists and dicts."
    )


def require_plain_state(value: Any, where: str) -> None:
    """Refuse state that could not be loaded here, and name the place in it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            require_plain_state(key, where)
            require_plain_state(item, f"{where}[{key!r}]")
    elif type(value) in (list, tuple, set):
        for item in value:
            require_plain_state(item, where)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        return
    elif not (isinstance(value, torch.Tensor) or type(value) in PLAIN_TYPES):
        raise not_plain(where, f"is a {type(value).__name__}")
