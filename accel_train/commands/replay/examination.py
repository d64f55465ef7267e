"""Take one step's forward and backward passes, and say what they show."""

import heapq
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from typing import Any

import torch
from torch import nn

from accel_train.base.batches import cloned, leaves_of, some_samples, to_device
from accel_train.base.errors import shortlist
from accel_train.base.name_globs import named_parameters
from accel_train.base.torch_private import is_batch_norm
from accel_train.commands.replay.module_watch import ModuleWatch, is_finite
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.model.buffer_rollback import rolled_back
from accel_train.model.modes import set_modes
from accel_train.storage.checkpoints import PROCESSES, SCALER
from accel_train.storage.plain_pickles import load_pickle
from accel_train.task import defines
from accel_train.training.forward_pass import loss_terms, prepare_batch
from accel_train.training.growth import ModelChanges
from accel_train.training.guard import name_samples
from accel_train.training.passes import step_passes, unwrapped_objective
from accel_train.training.weighing import loss_weights, take_counts, weighted_sum

MOST_BLAMED, MOST_TRIALS, MOST_GRADIENTS = 5, 200, 5


class Examination:
    def __init__(self, run: Run, model: nn.Module) -> None:
        self.run, self.model = run, model
        ModelChanges(run, model).before_step(run.progress)
        with closing(run.loader.steps(run.state.step, run.device)) as steps:
            self.micro_batches = next(steps)
        self.suspect = self.micro_batches[0]
        """The micro-batch with the worst loss or gradient, once `lines` has run."""

    def lines(self, processes: int) -> Iterator[str]:
        run, scores, scale = self.run, [], _loss_scale(self.run)
        watches: list[ModuleWatch] = []
        yield f"\nStep {run.state.logged_step + 1}:"
        if processes > 1 and (run.loader.splits_itself or hasattr(run.loader.stream, "shard")):
            yield "  The stream shards itself, so on one process it gives other samples than the run had."
        objective, totals = unwrapped_objective(run, self.model), dict[str, Any]()

        def watched() -> AbstractContextManager[None]:
            watches.append(ModuleWatch(self.model))
            return watches[-1].watching()

        with rolled_back(run.task, self.model):
            passes = step_passes(run, objective, self.micro_batches, run.progress, scale, watched)
            for micro, _, _, loss, terms in passes:
                gradients = {name: gradient / scale for name, gradient in self._take_gradients().items()}
                totals |= {name: totals.get(name, 0) + gradient for name, gradient in gradients.items()}
                scores.append(_score(loss, gradients))
                place = f" on process {micro.number * processes // len(self.micro_batches)}" if processes > 1 else ""
                values = "  ".join(f"{name} {value.item():.5g}" for name, value in terms.items())
                yield f"  micro-batch {micro.number}{place}: {values}; {name_samples([micro], limit=16)}"

        self.suspect = self.micro_batches[scores.index(max(scores))]
        if max(scores) == math.inf:
            ahead, watch = watches[0], watches[1 + scores.index(math.inf)]
            if scale != 1:
                yield f"The backward pass has fp16's loss scale of {scale:g}, as the run's had."
            fault = ahead.output or watch.output or watch.gradient
            yield f"First fault: {fault or 'a term is not finite, though every module is'}."
            yield self._blame([m for m, score in zip(self.micro_batches, scores, strict=True) if score == math.inf])
        else:
            yield "The loss and every gradient are finite."
            yield self._blame([self.suspect], is_by_size=True)
        norms = {name: float(gradient.norm()) for name, gradient in totals.items()}
        largest = heapq.nlargest(MOST_GRADIENTS, norms, key=lambda n: math.inf if math.isnan(norms[n]) else norms[n])
        yield f"Largest gradients, of a total norm of {math.hypot(*norms.values()):.4g}:"
        yield from (f"  {norms[name]:<10.4g} {name}" for name in largest)

    def _take_gradients(self) -> dict[str, torch.Tensor]:
        found = {name: p.grad.to_dense() for name, p in named_parameters(self.model).items() if p.grad is not None}
        self.model.zero_grad()
        return found

    def _blame(self, micro_batches: list[MicroBatch], is_by_size: bool = False) -> str:
        """Batch norm would spread one sample's fault over all, so its layers use their running statistics here."""
        modes = {module: module.training for module in self.model.modules()}
        for module in filter(is_batch_norm, modes):
            module.eval()
        try:
            found = [pair for micro in micro_batches for pair in self._worst_samples(micro, is_by_size)]
        except Exception as error:  # the task's own code, on batches that it was not written for
            return f"Its samples cannot be tried apart ({type(error).__name__}: {error!s:.100})."
        finally:
            set_modes(modes)
        if is_by_size:
            named = shortlist(f"{sample} ({score:.3g})" for score, sample in sorted(found, reverse=True))
            return f"Samples with the largest gradients, in micro-batch {self.suspect.number}: {named}."
        if not found:
            return "No single sample is to blame: alone, each is finite."
        more = " and maybe more" if len(found) >= MOST_BLAMED else ""
        return f"To blame: {shortlist(sample for _, sample in found)}{more}."

    def _worst_samples(self, micro: MicroBatch, is_by_size: bool) -> Iterator[tuple[float, str]]:
        """Halve the worst part again and again, so that a batch of thousands takes a few dozen passes."""
        names = [f"{name} sample {index}" for name, indices in micro.samples for index in indices]
        batch = prepare_batch(self.run, micro, self.run.progress, keep_original=True)
        if len(names) > 1 and _shapes(some_samples(batch, slice(1), len(names))) == _shapes(batch):
            raise ValueError("no tensor of the batch has one row per sample")
        if len(names) == 1 and is_by_size:
            yield self._try(batch, micro), names[0]
            return
        parts, found = [(-math.inf, 0, len(names))], 0
        for _ in range(MOST_TRIALS):
            if not parts or found == MOST_BLAMED:
                return
            score, start, stop = heapq.heappop(parts)
            if stop - start == 1:
                found += 1
                yield -score, names[start]
                continue
            middle = (start + stop) // 2
            for low, high in ((start, middle), (middle, stop)):
                score = self._try(some_samples(batch, slice(low, high), len(names)), micro)
                if is_by_size or score == math.inf:
                    heapq.heappush(parts, (-score * (high - low), low, high))

    def _try(self, batch: Any, micro: MicroBatch) -> float:
        run = self.run
        counts, weights = take_counts(run.task, to_device(batch, torch.device("cpu"))), loss_weights(run, run.progress)
        with rolled_back(run.task, self.model):
            run.seed("use", run.progress.step, micro.number)
            if defines(run.task, "embed") and not is_finite(run.task.embed(self.model, cloned(batch), run.progress)):
                return math.inf
            terms = loss_terms(run, self.model, cloned(batch), run.progress)
            loss = weighted_sum(terms, lambda name: weights.get(name, 1.0) if counts.get(name, 1) else 0.0)
            if loss is not None and loss.requires_grad:
                loss.backward()
        return 0.0 if loss is None else _score(loss, self._take_gradients())


def _loss_scale(run: Run) -> float:
    if run.accelerator.scaler is None:
        return 1.0
    stored = run.checkpoint and run.checkpoint.path / SCALER
    if not (stored and stored.exists()):
        return run.accelerator.scaler.get_scale()
    return float(load_pickle(stored)["scale"]) * len(load_pickle(stored.with_name(PROCESSES)))


def _shapes(batch: Any) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in leaves_of(batch)]


def _score(loss: torch.Tensor, gradients: dict[str, torch.Tensor]) -> float:
    """The gradient's norm; infinite if anything is not finite."""
    norm = math.hypot(*(float(gradient.norm()) for gradient in gradients.values()))
    return norm if math.isfinite(norm + loss.item()) else math.inf
