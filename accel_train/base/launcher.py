"""The process that launched this one. Imported before torch, so that it sees the launcher while that still lives."""

import os
import sys

import psutil

if sys.platform == "win32":  # here, since this is the package's first import
    raise ImportError(
        "accel-train needs POSIX signals and file locks. On Windows, run it in WSL; or use Linux or macOS."
    )

PARENT_AT_START = os.getppid()


def _note_parent() -> None:
    """`notebook_launcher` forks its processes after this module was imported."""
    global PARENT_AT_START
    PARENT_AT_START = os.getppid()


os.register_at_fork(after_in_child=_note_parent)


def is_launched() -> bool:
    """By `accelerate launch` or `torchrun`. A plain `nohup python train.py` must outlive its shell."""
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


def _command_line() -> str:
    try:
        return " ".join(psutil.Process(PARENT_AT_START).cmdline())
    except psutil.Error:
        return ""


def is_gone() -> bool:
    if not is_launched():
        return False
    if PARENT_AT_START == 1:  # adopted before the first line ran, unless the launcher is a container's first process
        return not any(word in _command_line() for word in ("accelerate", "torchrun", "torch.distributed"))
    return os.getppid() != PARENT_AT_START


def user_chose_threads() -> bool:
    """Launchers set OMP_NUM_THREADS to 1 unasked; their own environment shows whether the user did."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or not is_launched():
        return "OMP_NUM_THREADS" in os.environ
    try:
        was_set = "OMP_NUM_THREADS" in psutil.Process(PARENT_AT_START).environ()
    except psutil.Error:
        return True
    return was_set or "num_cpu_threads_per_process" in _command_line().replace("-", "_")
