"""Checks that call the task directly: its gradients and its evaluation."""

import math
import time
from contextlib import closing
from functools import partial

import numpy as np
from torch import nn

from accel_train.base.errors import shortlist
from accel_train.base.name_globs import named_parameters
from accel_train.commands.check.findings import Finding
from accel_train.commands.check.overlap import judge_overlap
from accel_train.commands.check.splitting import judge_micro_batch_size
from accel_train.commands.check.trials import Subject
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.evaluation.inference import inference
from accel_train.evaluation.measuring import batches_of, measure
from accel_train.lifecycle.opening import open_run
from accel_train.model.building import build_model
from accel_train.optim.closures import Closure
from accel_train.optim.combined import build_optimizer
from accel_train.task import Progress, defines
from accel_train.training.clipping import clip_gradients
from accel_train.training.growth import ModelChanges
from accel_train.training.passes import step_passes, unwrapped_objective
from accel_train.training.step_record import StepRecord
from accel_train.training.step_result import Outcome

REPEATS, LEAST_REPEATS = 30, 6
SECONDS_PER_PROBE = 4.0


def probe(subject: Subject) -> list[Finding]:
    with open_run(subject.task, subject.config) as run:
        overlap = judge_overlap(run)
        model = build_model(run)
        learner = Learner(run, model)
        falling = judge_repeated_batch(learner)
        # After those steps, so that no layer that starts at zero hides a fault. Not if they went astray, though.
        model = model if falling.verdict == "ok" else build_model(run)
        splitting, evaluation = judge_micro_batch_size(run, model, learner.progress), judge_evaluation(run, model)
        return [splitting, judge_gradients(Learner(run, model), subject.real_steps), falling, evaluation, overlap]


class Learner:
    """Steps on batches of the caller's choice, with the loop's own parts."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self.run, self.model, self.progress = run, model, Progress(0, 0.0, 0, run.phase)
        self.changes = ModelChanges(run, model)
        self.changes.before_step(self.progress)
        self.objective, self.optimizer = unwrapped_objective(run, model), build_optimizer(run, model)
        self.batches = run.cleanup.enter_context(closing(run.loader.steps(0, run.device)))

    def compute_gradients(self, micro_batches: list[MicroBatch], progress: Progress) -> Outcome:
        run, record = self.run, StepRecord(self.run)
        self.optimizer.zero_grad()
        for taken in step_passes(run, self.objective, micro_batches, progress):
            record.add(taken.micro, taken.batch, taken.weighing, taken.terms)
        return record.read(self.objective, clip_gradients(run, self.optimizer))

    def step(self, outcome: Outcome, progress: Progress, warmth: float) -> None:
        groups = [group for group in self.optimizer.param_groups if group.get("lr") is not None]
        peaks = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * warmth
        self.optimizer.step(
            Closure(self.run, outcome, partial(self.compute_gradients, outcome.micro_batches, progress))
        )
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak


def judge_repeated_batch(learner: Learner) -> Finding:
    micro_batches, began = next(learner.batches), time.monotonic()
    losses: list[float] = []
    while len(losses) < REPEATS and (len(losses) < LEAST_REPEATS or time.monotonic() - began < SECONDS_PER_PROBE):
        outcome = learner.compute_gradients(micro_batches, learner.progress)
        losses.append(outcome.loss)
        has_warmup = learner.run.config.optim.warmup or defines(learner.run.task, "build_scheduler")
        learner.step(outcome, learner.progress, min(1.0, len(losses) / 10) if has_warmup else 1.0)
    last = min(losses[-len(losses) // 3 :])
    course = f"from {losses[0]:.4g} to {last:.4g} in {len(losses)} steps"
    if last < losses[0] - 1e-5 * abs(losses[0]):
        return Finding("ok", "learning", f"the loss falls on one repeated batch, {course}.")
    fix = "Lower --optim.lr if it rose. If it stood still, raise it, and look for a .detach() or a no_grad on its way."
    fix = (
        fix if math.isfinite(losses[0]) else "Look for a division by 0 or a logarithm of 0; give masked means `counts`."
    )
    return Finding("FAULT", "learning", f"the loss does not fall on one repeated batch: it goes {course}.", fix)


def judge_gradients(learner: Learner, real_steps: int) -> Finding:
    """At steps from all over the real run, since terms may alternate and layers may join late."""
    trainable, reached = set(), set()
    for step in sorted({*range(6), real_steps // 2, real_steps // 2 + 1, max(0, real_steps - 2), real_steps - 1}):
        progress = Progress(step, min(1.0, step / real_steps), 0, learner.run.phase)
        if learner.changes.before_step(progress):
            learner.objective = unwrapped_objective(learner.run, learner.model)
            learner.optimizer.follow_model()
        outcome = learner.compute_gradients(next(learner.batches), progress)
        for name, parameter in named_parameters(learner.model).items():
            trainable |= {name} if parameter.requires_grad else set()
            reached |= {name} if parameter.grad is not None and parameter.grad.any() else set()
        learner.step(outcome, progress, 0.1)
    held = set(learner.optimizer.parameters)
    if forgotten := [name for name, p in named_parameters(learner.model).items() if name in reached and p not in held]:
        fix = "Give them to an optimizer in build_optimizer, or --freeze them."
        return Finding(
            "FAULT", "gradients", f"these trainable parameters have no optimizer: {shortlist(forgotten)}.", fix
        )
    if idle := sorted(trainable - reached):
        fix = "Use them in a loss term, with no .detach(), rounding or no_grad on the way; or --freeze them."
        return Finding("FAULT", "gradients", f"these trainable parameters get no gradient: {shortlist(idle)}.", fix)
    return Finding("ok", "gradients", f"all {len(trainable)} trainable parameters get a gradient.")


def judge_evaluation(run: Run, model: nn.Module) -> Finding:
    sets = run.data.val | run.data.test
    if not sets:
        return Finding("unknown", "evaluation", "the task has no validation set.")
    rounds: list[dict[str, float]] = [{}, {}]
    for metrics in rounds:
        with inference(run, model):
            for name, dataset in sets.items():
                measured = measure(run, model, batches_of(run, name, dataset, run.config.eval.samples), run.progress)
                metrics |= measured.metrics if measured else {}
    first, second = rounds
    if changed := [
        f"{k} {v:.6g} and {second[k]:.6g}"
        for k, v in first.items()
        if not np.isclose(v, second[k], rtol=1e-7, atol=0, equal_nan=True)
    ]:
        fix = "Use no private generator in the validation set, losses or metrics, and change no state while evaluating."
        return Finding(
            "FAULT", "evaluation", f"two evaluations of the same weights differ: {shortlist(changed, 3)}.", fix
        )
    return Finding("ok", "evaluation", "two evaluations give the same metrics.")
