"""Checks that compare short real runs: stopped and resumed, on two processes, and reloaded from the export."""

import copy
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_train import load_model
from accel_train.base.errors import shortlist
from accel_train.base.seeding import seed_generators
from accel_train.commands.check.findings import Finding
from accel_train.commands.check.trials import STEPS, Subject
from accel_train.config.task_lookup import copied_loop
from accel_train.loop import train
from accel_train.model.objective import check_terms
from accel_train.reporting.history import read_records
from accel_train.storage.weights import model_tensors
from accel_train.task import Progress, Task


@dataclass
class Trained:
    losses: list[float]
    weights: dict[str, Any] = field(default_factory=dict)
    """As arrays: a tensor in a pipe would need its sender to stay alive."""
    parameters: list[str] = field(default_factory=list)
    has_batch_norm: bool = False
    suspects: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def _steps(subject: Subject, stop_at: int) -> Iterator[Any]:
    """The last step stops too: the test sets and the task's exports may take long."""
    for step in (copied_loop(type(subject.task)) or train)(subject.task, subject.config):
        if step.step == stop_at:
            step.request_stop()
        yield step


def _trained(subject: Subject, model: nn.Module) -> Trained:
    assert subject.config.out
    losses = [
        row.get("train/loss")
        for row in read_records(subject.config.out / "metrics.jsonl")
        if "train/skipped_steps" in row
    ]
    weights = {name: tensor.detach().cpu().float().numpy() for name, tensor in model_tensors(model).items()}
    has_batch_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in model.modules())
    names = [name for name, tensor in model_tensors(model).items() if isinstance(tensor, nn.Parameter)]
    return Trained([math.nan if loss is None else loss for loss in losses], weights, names, has_batch_norm)


def first_half(subject: Subject) -> None:
    for _ in _steps(subject, STEPS // 2):
        pass


def second_half(subject: Subject) -> Trained:
    """In an empty folder, that is the whole run."""
    return _trained(subject, [step.model for step in _steps(subject, STEPS)][-1])


def uninterrupted(subject: Subject) -> Trained:
    task, fresh_task = subject.task, copy.deepcopy(subject.task)
    data, batches, before = _spy(task, "build_data"), _spy(task, "augment_batch"), None
    for step in _steps(subject, STEPS):
        roots = {"task": task, "model": step.model, "train set": data[0].train}
        now = {path: value for name, root in roots.items() for path, value in _fingerprints(name, root)}
        before = before or now
    assert before
    trained = _trained(subject, step.model)
    trained.suspects = [path for path, value in now.items() if before.get(path) != value]
    trained.findings = [_judge_export(subject, fresh_task, step.model, batches[-1], step.progress)]
    return trained


def _spy(task: Task, method: str) -> list[Any]:
    """A list that will hold the latest result of the method."""
    original = getattr(task, method)
    latest: list[Any] = []

    def remembering(*arguments: Any) -> Any:
        latest[:] = [original(*arguments)]
        return latest[0]

    object.__setattr__(task, method, remembering)
    return latest


def _fingerprints(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Of what a checkpoint does not hold: plain attributes, generators and buffers that are not persistent."""
    if isinstance(value, torch.Generator):
        yield f"{path} (a private generator)", hash(bytes(value.get_state().tolist()))
    elif isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        yield f"{path} (a private generator)", repr(copy.deepcopy(value).random())
    elif isinstance(value, Tensor | np.ndarray):
        yield path, repr(value.reshape(-1)[:1000].tolist())
    elif isinstance(value, bool | int | float | str | None):
        yield path, repr(value)
    elif isinstance(value, list | tuple | set):
        yield path, len(value)
    elif depth < 6 and (
        isinstance(value, dict)
        or (hasattr(value, "__dict__") and (isinstance(value, nn.Module) or not callable(value)))
    ):
        inside = value if isinstance(value, dict) else vars(value)
        if isinstance(value, nn.Module):
            loose = {name: value._buffers[name] for name in value._non_persistent_buffers_set}
            inside = {k: v for k, v in inside.items() if k not in vars(nn.Module())} | value._modules | loose
        for name, item in list(inside.items())[:200]:
            yield from _fingerprints(f"{path}.{name}", item, depth + 1)


def _differing(first: Trained, second: Trained, tolerance: float) -> list[str]:
    def differ(a: Any, b: Any) -> bool:
        return np.shape(a) != np.shape(b) or not np.allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)

    names = [name for name, value in first.weights.items() if differ(value, second.weights[name])]
    return names or (["the loss"] if differ(first.losses, second.losses) else [])


def judge_resume(whole: Trained, resumed: Trained) -> Finding:
    if not _differing(whole, resumed, tolerance=0):
        return Finding("ok", "resume", "a stopped and resumed run ends on the same weights, bit for bit.")
    suspects = f" These change during training and are not saved: {shortlist(whole.suspects, 6)}." * bool(
        whole.suspects
    )
    generators = (
        "Draw from torch's, NumPy's or Python's global generator, which the loop seeds; not from a private one."
    )
    if not np.array_equal(whole.losses[: STEPS // 2], resumed.losses[: STEPS // 2], equal_nan=True):
        text = "two launches differ even before the stop, so something is random without a seed."
        return Finding(
            "FAULT", "resume", text + suspects, f"{generators} Sort what comes from a set or a folder listing."
        )
    fix = f"Compute such state from `progress`, make it a buffer, or return it from the task's state_dict. {generators}"
    return Finding("FAULT", "resume", f"a resumed run ends on other weights than an uninterrupted one.{suspects}", fix)


def judge_process_count(whole: Trained, pair: Trained) -> Finding:
    differing = _differing(whole, pair, tolerance=1e-5)
    if not differing:
        return Finding("ok", "process count", "two processes give the same weights as one.")
    text = f"two processes give another result than one, in {shortlist(differing, 4)}."
    if whole.has_batch_norm and not set(differing) & set(whole.parameters):
        fix = "Use GroupNorm or LayerNorm, or --freeze those layers; or accept that these statistics vary a little."
        return Finding("FAULT", "process count", f"{text} Batch norm keeps the first process's statistics only.", fix)
    fix = "Keep no state that a forward pass updates, use no private generator, and do not look at the process's rank."
    return Finding("FAULT", "process count", text, fix)


def _judge_export(subject: Subject, fresh_task: Task, model: nn.Module, batch: Any, progress: Progress) -> Finding:
    assert subject.config.out
    task, device, note = subject.task, next(model.parameters()).device, ""
    seed_generators(1234567)  # whatever build_model draws and the file does not hold will differ
    try:
        reloaded = load_model(subject.config.out, fresh_task, device)
    except (AttributeError, KeyError, TypeError):
        reloaded = load_model(subject.config.out, task, device)
        note = " But build_model needs build_data first: pass what it takes through Data(info=...)."
    state, values = copy.deepcopy(task.state_dict()), []
    for module in (model.eval(), reloaded, model):
        if state:
            task.load_state_dict(copy.deepcopy(state))
        seed_generators(0, device)
        with torch.no_grad():
            terms = check_terms(task.losses(module, copy.deepcopy(batch), progress), device)
        values.append([value.item() for value in terms.values()])
    if not np.allclose(values[0], values[2], rtol=1e-6, atol=0, equal_nan=True):
        return Finding("unknown", "export", "the same model gives other outputs on each call, so none can be compared.")
    if np.allclose(values[0], values[1], rtol=1e-6, atol=0, equal_nan=True):
        return Finding("ok", "export", f"the stored weights reload to the same outputs.{note}")
    theirs = dict(_fingerprints("model", reloaded))
    suspects = [path for path, value in _fingerprints("model", model) if theirs.get(path) != value]
    return Finding(
        "FAULT",
        "export",
        "the stored weights reload to other outputs."
        + f" These are not in the file: {shortlist(suspects, 6)}." * bool(suspects),
        "Whatever the model draws at random or training changes must be a parameter or a persistent buffer.",
    )
