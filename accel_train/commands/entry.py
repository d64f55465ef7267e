"""The training command: its flags in, and one message and an honest exit status out."""

import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from accel_train.base.errors import Interrupted, UserError
from accel_train.base.torch_private import default_store
from accel_train.commands.flags import LoopOf, is_first_process, parse_command
from accel_train.config.feedback import Feedback
from accel_train.config.schema import Config, called
from accel_train.runtime.collectives import PeerFailed, is_lost_peer, is_timeout, leave_process_groups
from accel_train.task import Task
from accel_train.workflows.phases import Loop

REQUEUE_MARKER = "ACCEL_TRAIN_REQUEUE_MARKER"
"""Names a file to create when SIGUSR1 has stopped the run. srun's own status may be that of a task it has killed."""


@contextmanager
def command(
    default_task: str | type[Task] = "radiance", arguments: Sequence[str] | None = None, loop: Loop | None = None
) -> Iterator[tuple[Task, Config]]:
    """Give the task and config of the command line, and end the process if the body fails or its run is stopped.

    Give your copy of the loop as `loop` if it has flags of its own.
    """
    with command_for(default_task, arguments, lambda _: loop) as parsed:
        yield parsed


@contextmanager
def command_for(
    default_task: str | type[Task], arguments: Sequence[str] | None, loop_of: LoopOf
) -> Iterator[tuple[Task, Config]]:
    feedback = Feedback()
    with errors_for_people():
        try:
            task, config = parse_command(sys.argv[1:] if arguments is None else arguments, default_task, loop_of)
        except BrokenPipeError:  # as in `--help | head`
            os._exit(128 + signal.SIGPIPE)
        yield task, called(config, is_command=True, feedback=feedback)
        if feedback.unheard_error:
            raise feedback.unheard_error
    leave_process_groups()
    if feedback.stopped:
        sys.exit(3)


@contextmanager
def _forgiving_terminal() -> Iterator[None]:
    """A closed pipe, or a letter that the terminal lacks, must not end the command or change its status."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (until the process ends)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except BrokenPipeError:  # Python would try again as it exits, and give the status 120
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def errors_for_people() -> Iterator[None]:
    with _forgiving_terminal(), _one_message():
        yield


@contextmanager
def _one_message() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if isinstance(error, PeerFailed):
            time.sleep(1)  # that one prints its error first
        _end(f"\nError: {error}\n", 1)
    except Interrupted as interruption:
        if interruption.signal_number == signal.SIGUSR1 and (marker := os.environ.get(REQUEUE_MARKER)):
            with suppress(OSError):
                Path(marker).touch()
        _end(f"\n{interruption}\n", 128 + interruption.signal_number)
    except KeyboardInterrupt:
        _end("\nStopped by Ctrl-C. Run the same command to resume.\n", 128 + signal.SIGINT)
    except SystemExit as leaving:  # tyro has printed its message, on the first process only
        if leaving.code and not dist.is_initialized() and not is_first_process():
            time.sleep(5)
        raise
    except Exception as error:
        if is_lost_peer(error):
            time.sleep(0.5)  # the process that ended may be about to say why
            _end(
                "\nError: another process of this run ended, or was killed. Run the same command to resume.\n",
                1,
            )
        if is_timeout(error):
            _end(
                "\nError: a process has not come within --distributed.timeout-minutes. The warning above, and logs/, "
                "say where each one stood. Run the same command to resume, or raise that limit if it was only slow.\n",
                1,
            )
        _end(traceback.format_exc(), 1)


def _is_first() -> bool:
    """Of the processes on this machine that fail, only one prints its error: the first, since it has the cause."""
    if dist.is_initialized():
        with suppress(RuntimeError):  # the store went with the launcher
            return default_store().add(f"failed/{os.environ.get('GROUP_RANK')}", 1) == 1
    return is_first_process()


def _end(message: str, status: int) -> NoReturn:
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    is_first = is_alone or _is_first()
    if not is_first and not dist.is_initialized():
        time.sleep(10)  # if the first process fails too, the launcher ends this one meanwhile
        is_first = True
    with suppress(OSError):
        sys.stdout.flush()
    if is_first:
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)
    if is_alone:
        sys.exit(status)
    if not is_first:
        time.sleep(1)  # the launcher ends all once one has ended: let the first finish printing
    os._exit(status)  # an orderly end would wait for processes that may never come
