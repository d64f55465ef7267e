"""Say what to do about a full disk or a full memory."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from accel_train.base.errors import UserError
from accel_train.config.arithmetic import divisors
from accel_train.config.schema import Config

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclass
class Circumstances:
    micro_batch_size: int | None = None


def is_out_of_memory(error: BaseException) -> bool:
    is_runtime = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("can't allocate memory", "out of memory", "not enough memory")
    )
    return is_runtime or isinstance(error, torch.OutOfMemoryError | MemoryError)


def out_of_memory(error: BaseException, flag: str, size: int) -> UserError:
    cause = str(error).strip().splitlines()[0][:200] if str(error).strip() else type(error).__name__
    fix = "Even one sample does not fit: shrink the model or its input, or try --precision bf16."
    if size > 1:
        fix = f"Run the same command with {flag} {divisors(size)[-2]} (it is {size} now); the run goes on with it."
    return UserError(f"Out of memory ({cause}).\n{fix}")


@contextmanager
def explained(config: Config) -> Iterator[Circumstances]:
    circumstances = Circumstances()
    try:
        yield circumstances
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        raise UserError(
            f"Cannot write to {error.filename or config.out}: {error.strerror}. Earlier checkpoints are whole. "
            "Free some space, then run the same command."
        ) from error
    except (RuntimeError, MemoryError) as error:
        if circumstances.micro_batch_size is None or not is_out_of_memory(error):
            raise
        raise out_of_memory(error, "--micro-batch-size", circumstances.micro_batch_size) from error
