"""Checks that compare short real runs: stopped and resumed, on two processes, and reloaded from the export."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from accel_train import load_model
from accel_train.base.batches import cloned
from accel_train.base.errors import shortlist
from accel_train.base.fingerprints import fingerprints
from accel_train.base.seeding import seed_generators
from accel_train.base.torch_private import is_batch_norm
from accel_train.commands.check.findings import Finding, hazards_as_faults
from accel_train.commands.check.trials import STEPS, Subject
from accel_train.config.feedback import Feedback
from accel_train.config.task_lookup import copied_loop
from accel_train.context import Run
from accel_train.lifecycle.comparison import EXACT, first_difference
from accel_train.loop import train
from accel_train.reporting.history import read_records
from accel_train.storage import layout
from accel_train.storage.notes import StepNote
from accel_train.storage.weight_sources import newest_checkpoint
from accel_train.storage.weights import load_tensors, model_tensors
from accel_train.task import Progress, Task
from accel_train.training.passes import all_terms


@dataclass
class Trained:
    losses: list[float]
    weights: dict[str, Any] = field(default_factory=dict)
    """As arrays: a tensor in a pipe would need its sender to stay alive."""
    parameters: list[str] = field(default_factory=list)
    has_batch_norm: bool = False
    steps: list[StepNote] = field(default_factory=list)
    """Those of its last launch."""
    suspects: list[str] = field(default_factory=list)
    hazards: list[Finding] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def _steps(subject: Subject, stop_at: int) -> Iterator[Any]:
    """The last step stops too: the test sets and the task's exports may take long."""
    for step in (copied_loop(type(subject.task)) or train)(subject.task, subject.config):
        if step.step == stop_at:
            step.request_stop()
        yield step


def _trained(subject: Subject, model: nn.Module, hazards: list[Finding]) -> Trained:
    assert subject.config.out
    losses = [
        row.get("train/loss")
        for row in read_records(subject.config.out / layout.HISTORY)
        if "train/skipped_steps" in row
    ]
    weights = {
        name: tensor.detach().cpu().to(torch.cfloat if tensor.is_complex() else torch.float, copy=True).numpy()
        for name, tensor in model_tensors(model).items()
    }
    has_batch_norm = any(is_batch_norm(m) and m.training for m in model.modules())
    names = [name for name, tensor in model_tensors(model).items() if isinstance(tensor, nn.Parameter)]
    return Trained(
        [math.nan if loss is None else loss for loss in losses],
        weights,
        names,
        has_batch_norm,
        _feedback(subject).steps,
        hazards=hazards,
    )


def _feedback(subject: Subject) -> Feedback:
    assert subject.config._call.feedback
    return subject.config._call.feedback


def first_half(subject: Subject) -> list[StepNote]:
    for _ in _steps(subject, STEPS // 2):
        pass
    return _feedback(subject).steps


def second_half(subject: Subject) -> Trained:
    """In an empty folder, that is the whole run."""
    with hazards_as_faults() as hazards:
        model = [step.model for step in _steps(subject, STEPS)][-1]
    return _trained(subject, model, hazards)


def uninterrupted(subject: Subject) -> Trained:
    task, fresh_task = subject.task, copy.deepcopy(subject.task)
    data, batches, before = _spy(task, "build_data"), _spy(task, "augment_batch"), None
    with hazards_as_faults() as hazards:
        for step in _steps(subject, STEPS):
            roots = {"train set": data[0].train, "batch sampler": data[0].batch_sampler}
            now = fingerprints(task=task, model=step.model, **roots)
            before, run = before or now, _feedback(subject).run
    assert before
    trained = _trained(subject, step.model, hazards)
    trained.suspects = [path for path, value in now.items() if before.get(path) != value]
    trained.findings = [_judge_export(run, fresh_task, step.model, batches[-1], step.progress)]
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


def _differing(first: Trained, second: Trained, tolerance: float) -> list[str]:
    def differ(a: Any, b: Any) -> bool:
        return np.shape(a) != np.shape(b) or not np.allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)

    names = [name for name, value in first.weights.items() if differ(value, second.weights[name])]
    return names or (["the loss"] if differ(first.losses, second.losses) else [])


def judge_resume(whole: Trained, steps: list[StepNote], resumed: Trained, not_deterministic: str | None) -> Finding:
    """By the comparison that every resume makes, over all steps. `steps` are those before the stop."""
    if not_deterministic and not _differing(whole, resumed, tolerance=1e-4):
        text = f"{not_deterministic}, so a resume agrees up to rounding only."
        return Finding("unknown", "resume", text)
    pairs = zip(whole.steps, steps + resumed.steps, strict=True)
    difference = next(filter(None, (first_difference(*pair, EXACT) for pair in pairs)), None)
    if difference is None:
        return Finding("ok", "resume", "a stopped and resumed run ends on the same weights, bit for bit.")
    suspects = (
        f" These change during training and are not saved: {shortlist(whole.suspects, 6)}." if whole.suspects else ""
    )
    generators = (
        "Draw from torch's, NumPy's or Python's global generator, which the loop seeds; not from a private one."
    )
    if difference.step <= len(steps):
        text = f"two launches differ even before the stop, so something is random without a seed: {difference}."
        return Finding(
            "FAULT", "resume", text + suspects, f"{generators} Sort what comes from a set or a folder listing."
        )
    text = f"a resumed run does not reproduce an uninterrupted one: {difference}. Usual causes: {difference.causes}."
    fix = f"Compute such state from `progress`, make it a buffer, or return it from the task's state_dict. {generators}"
    return Finding("FAULT", "resume", text + suspects, fix)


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


def _judge_export(run: Run, fresh_task: Task, model: nn.Module, batch: Any, progress: Progress) -> Finding:
    task, device, note = run.task, run.device, ""
    seed_generators(1234567)  # whatever build_model draws and the file does not hold will differ
    try:
        reloaded = load_model(run.folder, fresh_task, device)
    except (AttributeError, KeyError, TypeError):
        reloaded = load_model(run.folder, task, device)
        note = " But build_model needs build_data first: pass what it takes through Data(info=...)."
    # With an optimizer that has an evaluation mode, the weights to use are not those that the run has left in place.
    if checkpoint := newest_checkpoint(run.folder):
        load_tensors(model, checkpoint.weights("evaluated"))
    state, values = copy.deepcopy(task.state_dict()), []
    for module in (model.eval(), reloaded, model):
        if state:
            task.load_state_dict(copy.deepcopy(state))
        seed_generators(0, device)
        values.append([term.item() for term in all_terms(run, module, cloned(batch), progress).values()])
    if not np.allclose(values[0], values[2], rtol=1e-6, atol=0, equal_nan=True):
        return Finding("unknown", "export", "the same model gives other outputs on each call, so none can be compared.")
    if np.allclose(values[0], values[1], rtol=1e-6, atol=0, equal_nan=True):
        return Finding("ok", "export", f"the stored weights reload to the same outputs.{note}")
    theirs = fingerprints(model=reloaded)
    suspects = [path for path, value in fingerprints(model=model).items() if theirs.get(path) != value]
    text = "the stored weights reload to other outputs."
    if suspects:
        text += f" These are not in the file: {shortlist(suspects, 6)}."
    fix = "Whatever the model draws at random or training changes must be a parameter or a persistent buffer."
    return Finding("FAULT", "export", text, fix)
