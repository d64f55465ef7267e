"""`accel-train replay RUN --step N`: rebuild the moment before a step on one process, and examine that step."""

import pdb
import tempfile
from pathlib import Path

import torch
import tyro

from accel_train.base.errors import UserError
from accel_train.base.host_copy import host_copy
from accel_train.commands.replay.examination import Examination
from accel_train.commands.replay.rebuilding import compare_with_log, find_start, run_until
from accel_train.lifecycle.opening import open_run
from accel_train.lifecycle.process_state import load_process_state
from accel_train.model.building import build_model
from accel_train.runtime.threads import using_threads
from accel_train.storage import layout, own_files
from accel_train.storage.checkpoints import PROCESSES
from accel_train.storage.plain_pickles import load_pickle
from accel_train.storage.weights import model_tensors, write_tensors
from accel_train.task import defines
from accel_train.training.forward_pass import prepare_batch


def replay(run: Path, /, step: int, task: str | None = None, save: Path | None = None, debug: bool = False) -> None:
    """Train again up to a step, and show its terms, the samples and the module to blame, and its largest gradients.

    Nothing in the run folder changes. It imports the task file that the run was trained with.

    Args:
        run: The run folder.
        step: The step, as the logs count it.
        task: The task as file.py:Class, if its file has moved.
        save: A new folder to write the weights before that step, and each micro-batch, into.
        debug: Open pdb in the task's losses, on the micro-batch to blame.
    """
    if save and save.exists() and (not save.is_dir() or any(save.iterdir())):
        raise UserError(f"--save {save} is not empty. Choose a new folder.")
    with tempfile.TemporaryDirectory(prefix="accel-train-replay-") as scratch:
        start = find_start(run, step, task, Path(scratch))
        print(f"Replaying {run} from {f'step {start.step}' if start.step else 'its start'} up to step {step}.")
        if start.config.minutes is not None:
            print(
                "Its length is in minutes, so its schedules follow the clock, and the replay is only roughly the run."
            )
        with using_threads(start.threads):
            run_until(start, step - 1)
            if start.config._call.feedback and (verdict := start.config._call.feedback.verdict):
                print(verdict)
            print(compare_with_log(run, Path(scratch), start.step, step - 1))
            with open_run(start.task, start.config) as opened:
                if (reached := opened.state.logged_step) != step - 1:
                    raise UserError(
                        f"The replay ended at step {reached}, by the clock or an early stop. Name an earlier --step."
                    )
                model = build_model(opened)
                if opened.checkpoint:
                    load_process_state(opened, model, load_pickle(opened.checkpoint.path / PROCESSES))
                examination = Examination(opened, model)
                if save:
                    _save(examination, save)
                for line in examination.lines(start.processes):
                    print(line)
                if debug:
                    _debug(examination)


def _save(examination: Examination, folder: Path) -> None:
    run, model = examination.run, examination.model
    tensors = {name: host_copy(tensor) for name, tensor in model_tensors(model).items()}
    with own_files.creating(folder / layout.MODEL) as partial:
        write_tensors(tensors, partial, run.weights_info(model, {}))
    for micro in examination.micro_batches:
        batch = prepare_batch(run, micro, run.progress, keep_original=True)
        torch.save(batch, folder / f"micro-batch-{micro.number}.pt")
    print(f"Wrote the weights, and each micro-batch as the task's losses get it, to {folder}")


def _debug(examination: Examination) -> None:
    run = examination.run
    method = run.task.losses if defines(run.task, "losses") else run.task.embed
    batch = prepare_batch(run, examination.suspect, run.progress, keep_original=True)
    with run.accelerator.autocast():
        pdb.runcall(method, examination.model, batch, run.progress)


def main(arguments: list[str]) -> None:
    tyro.cli(replay, args=arguments, prog="accel-train replay")
