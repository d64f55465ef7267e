"""Run functions on a task in fresh processes, which share nothing that a restart would lose."""

import dataclasses
import multiprocessing
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from accel_train.base.errors import UserError
from accel_train.base.hazards import Hazard
from accel_train.base.torch_private import set_threads
from accel_train.commands.check.findings import Finding, fault_of
from accel_train.commands.flags import parse_command
from accel_train.config.schema import Config
from accel_train.config.task_lookup import copied_loop
from accel_train.config.trial_settings import TRAINING_ONLY, as_trial
from accel_train.diagnostics.determinism import REFUSED, NotDeterministicError
from accel_train.task import Task
from accel_train.workflows.phase_plan import plan_phases

STEPS, BATCH_SIZE = 6, 16
SECONDS_PER_TRIAL = 180.0


@dataclasses.dataclass(frozen=True)
class Subject:
    task: Task
    config: Config
    """Shortened."""
    real_steps: int


@dataclasses.dataclass(frozen=True)
class NotDeterministic(Finding):
    """The outcome of a trial that needs an operation which has no deterministic form on this device."""


Trial = Callable[[Subject], Any]


def _subject(arguments: list[str], folder: Path, is_strict: bool) -> Subject:
    task, config = parse_command(arguments, "task.py", copied_loop)
    if config.phases:
        first = plan_phases(task, config)[0]
        task, config = first.task, first.config
    batch_size = min(BATCH_SIZE, -(-config.batch_size // 4) * 4)
    short = {
        "steps": STEPS,
        "batch_size": batch_size,
        "micro_batch_size": None,
        "micro_batches": 2,
        "workers": 0,
        "precision": "no",
        "compile": False,
        "ema_decay": None,
        "dry_run": True,
        "deterministic": is_strict,
        "cuda": {"cudnn_benchmark": False, "tf32": False},
        "optim.warmup": 2 if config.optim.warmup else 0,
        "log.every": 1,
        "eval": {"every": 10**9, "best": None, "patience": None, "weights": "average"},
        "eval.samples": min(batch_size, 2 * (config.eval.batch_size or batch_size)),
        "checkpoint.every": 10**9,
        "distributed": {"exact_sum": False, "backend": "gloo" if "WORLD_SIZE" in os.environ else None},
    }
    return Subject(task, as_trial(config, folder, TRAINING_ONLY | short), config.steps or 1000)


def _in_child(
    trial: Trial, arguments: list[str], folder: Path, is_strict: bool, cwd: str, env: dict[str, str], pipe: Connection
) -> None:
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with open(os.devnull, "w") as silence:
        os.dup2(silence.fileno(), 1)
        os.dup2(silence.fileno(), 2)
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which the abrupt end below would leak
    set_threads(int(env["OMP_NUM_THREADS"]))
    try:
        outcome = trial(_subject(arguments, folder, is_strict and torch.cuda.is_available()))
    except Hazard as hazard:
        outcome = fault_of(hazard)
    except NotDeterministicError as error:
        outcome = NotDeterministic("unknown", "running", f"{error.operation} has no deterministic form on this device")
    except UserError as error:
        outcome = Finding("FAULT", "running", f"the task is refused. {error}")
    except Exception as error:
        where = " on two processes" if "WORLD_SIZE" in env else ""
        outcome = Finding("FAULT", "running", f"the task raises{where}:\n{traceback.format_exc()}")
        if found := REFUSED.match(str(error)):  # outside a run
            outcome = NotDeterministic("unknown", "running", f"{found[1]} has no deterministic form on this device")
    pipe.send(outcome)
    os._exit(0)


def _start(arguments: tuple[Any, ...], in_new_interpreter: bool) -> Any:
    """Forks of a server that has done the imports spare seconds, but share its hash seed, and so the order of a set.

    The run that the others are compared with therefore has an interpreter, and a hash seed, of its own.
    """
    context: Any = multiprocessing.get_context("spawn" if in_new_interpreter else "forkserver")
    context.set_forkserver_preload(["accel_train.loop", "torch._dynamo", "torch.utils.tensorboard"])
    child = context.Process(target=_in_child, args=arguments)
    child.start()
    return child


class Trials:
    def __init__(self, arguments: list[str], folder: Path, is_strict: bool = True) -> None:
        """With `is_strict`, a GPU allows only deterministic algorithms."""
        self._arguments, self._folder, self._is_strict = arguments, folder, is_strict
        self._env = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // 2))}

    def together(self, *trials: tuple[Trial, str]) -> list[Any]:
        return self._run([(trial, name, {}) for trial, name in trials], is_one_job=False)

    def on_two_processes(self, trial: Trial, name: str) -> Any:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
        is_one_gpu = torch.cuda.device_count() == 1
        places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(0 if is_one_gpu else rank)} for rank in range(2)]
        outcomes = self._run([(trial, name, place) for place in places], is_one_job=True)
        return next((outcome for outcome in outcomes if isinstance(outcome, Finding)), outcomes[0])

    def _run(self, trials: list[tuple[Trial, str, dict[str, str]]], is_one_job: bool) -> list[Any]:
        children, waiting = [], {}
        for number, (trial, name, env) in enumerate(trials):
            ours, theirs = multiprocessing.Pipe(duplex=False)
            environment = dict(os.environ) | self._env | env
            arguments = (trial, self._arguments, self._folder / name, self._is_strict, os.getcwd(), environment, theirs)
            children.append(_start(arguments, in_new_interpreter=name == "whole"))
            theirs.close()
            waiting[ours] = number
        late = Finding(
            "unknown",
            "running",
            f"{STEPS} steps took over {SECONDS_PER_TRIAL:.0f} s.",
            "Try a smaller model or less data, through the --task.* flags.",
        )
        outcomes: list[Any] = [late] * len(trials)
        deadline = time.monotonic() + SECONDS_PER_TRIAL
        try:
            while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
                pipe: Any = ready[0]
                try:
                    outcome = pipe.recv()
                except EOFError:
                    outcome = Finding("FAULT", "running", "the process died without a word. Did it run out of memory?")
                if is_one_job and isinstance(outcome, Finding):  # the first to fail has the cause
                    return [outcome]
                outcomes[waiting.pop(pipe)] = outcome
        finally:
            for child in children:
                child.kill()
                child.join()
        return outcomes
