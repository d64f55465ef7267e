"""What each process has of its own in a checkpoint: the task's state, its place in a stream, and its buffers."""

from typing import Any

from torch import nn

from accel_train.base.errors import UserError
from accel_train.base.host_copy import host_copy
from accel_train.context import Run
from accel_train.model.replicas import unlike_first
from accel_train.model.snapshots import back_on_device, on_device_marks, snapshot
from accel_train.storage.weights import load_tensors, model_tensors
from accel_train.task import defines


def process_state(run: Run, model: nn.Module) -> dict[str, Any]:
    """Collective."""
    if defines(run.task, "state_dict") and not defines(run.task, "load_state_dict"):
        raise UserError("The task has state_dict but no load_state_dict, so a resume would lose that state.")
    state = run.task.state_dict()
    own = {"task": snapshot(state, "The task's state_dict()"), "task_on_device": on_device_marks(state)}
    if run.peers.count > 1:  # forward passes may have updated them, and the model's file has the first process's
        buffers = {name: t for name, t in model_tensors(model).items() if not isinstance(t, nn.Parameter)}
        own["buffers"] = {name: host_copy(buffers[name]) for name in unlike_first(run, buffers)[run.peers.rank]}
    return own | {"loader": run.loader.state_dict()}


def load_process_state(run: Run, model: nn.Module, processes: list[dict[str, Any]]) -> dict[str, Any]:
    """Take this process's own state or, on another number of processes, the first one's. Returns it."""
    own = processes[run.peers.rank if len(processes) == run.peers.count else 0]
    load_task_state(run, own)
    if buffers := own.get("buffers"):
        load_tensors(model, buffers, resizable=buffers)
    run.loader.load_state_dict(own["loader"], run.state.step)
    return own


def load_task_state(run: Run, own: dict[str, Any]) -> None:
    if defines(run.task, "load_state_dict") and own["task"]:
        run.task.load_state_dict(back_on_device(own["task"], own.get("task_on_device", []), run.device))
