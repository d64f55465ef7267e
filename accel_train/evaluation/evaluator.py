"""When a run validates, tests and draws, and with which weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel_train.base.batches import first_samples
from accel_train.context import Run
from accel_train.evaluation.best_model import BestModel
from accel_train.evaluation.measuring import batches_of, call_on, measure, model_figures
from accel_train.model.buffer_rollback import Backup
from accel_train.model.ema import Ema
from accel_train.reporting.reporter import Reporter
from accel_train.runtime.fsdp import whole_parameters
from accel_train.task import defines


@contextmanager
def inference(run: Run, model: nn.Module) -> Iterator[None]:
    """Collective. Evaluation mode without gradients, with the buffers that would be exported; all undone after."""
    modes = {module: module.training for module in model.modules()}
    backup = Backup(run.task, model)
    backup.take()
    for buffer in model.buffers() if run.peers.count > 1 else ():
        shared = buffer.contiguous()
        dist.broadcast(shared.reshape(-1).view(torch.uint8), src=0)  # as bytes: gloo lacks some types
        buffer.copy_(shared)
    model.eval()
    try:
        with torch.no_grad(), whole_parameters(run.sharded_root):
            yield
    finally:
        backup.restore()
        for module, was_training in modes.items():
            module.training = was_training


class Evaluator:
    def __init__(self, run: Run, model: nn.Module, ema: Ema, reporter: Reporter) -> None:
        self._run, self._model, self._ema, self._reporter = run, model, ema, reporter
        self.best = BestModel(run, model)
        state, config = run.state, run.config.eval
        if run.checkpoint is None and config.at_start:
            state.owed = ["validate on request", "draw"]
        elif run.is_trained and state.evaluated_step != state.step:  # it was cut short, or the run was shortened
            state.owed = ["validate", "draw"]
        has_other_figures = defines(run.task, "summarize") or defines(run.task, "model_metrics")
        if config.best and state.step == 0 and defines(run.task, "metrics") and not has_other_figures:
            with inference(run, model):  # one sample is enough to learn the names, and to spare a wait for the error
                figures = self.figures(run.data.val, limit=1)
            if figures is not None:
                self.best.find_metric(figures)

    def settle(self) -> bool:
        """Collective. Do what is owed at this step, unless a signal comes. Tells whether there is a new best."""
        run, is_new_best = self._run, False
        if not run.state.owed:
            return False
        with run.clock.paused():
            while run.state.owed and not run.stop_signal:
                what = run.state.owed[0]
                if what == "draw":
                    self.draw_validation()
                elif what == "test":
                    self.test()
                else:
                    is_new_best |= self._validate(counts_for_best=what == "validate")
                if not run.stop_signal:
                    run.state.owed.pop(0)
        return is_new_best

    def figures(self, sets: Mapping[str, Any], limit: int | None) -> dict[str, float] | None:
        run = self._run
        figures: dict[str, float] = {}
        for name, dataset in sets.items():
            measured = measure(run, self._model, batches_of(run, name, dataset, limit), run.progress)
            if measured is None:
                return None
            figures |= measured.figures
        return figures

    def _validate(self, counts_for_best: bool) -> bool:
        run = self._run
        with self._ema.applied():
            with inference(run, self._model):
                figures = self.figures(run.data.val, run.config.eval.samples)
                if figures is None:
                    return False
                figures |= model_figures(run, self._model)
            is_new_best = counts_for_best and self.best.consider(figures)
        if counts_for_best:
            run.state.evaluated_step = run.state.step
        if run.state.stopped_early:  # this has become the last step
            self._reporter.log_training()
            run.state.owed[1:] = ["draw"]
        self._reporter.log_evaluation(figures)
        return is_new_best

    def chosen_weights(self) -> AbstractContextManager[None]:
        """The best ones where those are tracked, else the latest averaged ones."""
        return self._ema.applied() if self._run.state.best_step is None else self.best.applied()

    def test(self) -> None:
        run = self._run
        if not run.data.test:
            return
        with self.chosen_weights(), inference(run, self._model):
            figures = self.figures(run.data.test, run.config.eval.samples if run.config.dry_run else None)
        if figures is not None:
            self._reporter.log_evaluation(figures)

    def draw_validation(self) -> None:
        run = self._run
        if self._can_draw():
            with self._ema.applied(), inference(run, self._model):
                for name, dataset in run.data.val.items() if run.peers.is_main else ():
                    draw_set(run, self._model, name, dataset, self._reporter.log_media)
            run.stop_signal = int(run.peers.largest([float(run.signals.received)])[0])
            run.is_stopping |= bool(run.stop_signal)

    def draw_training(self, batch: Any) -> None:
        """Collective. `batch` is on the device, as the task's losses saw it."""
        run, every = self._run, self._run.config.media.train_every
        if every and (run.state.step % every == 0 or run.is_trained) and self._can_draw():
            with run.clock.paused(), inference(run, self._model), run.accelerator.autocast():
                if run.peers.is_main:
                    run.seed("draw")
                    few = first_samples(batch, run.config.media.samples, run.loader.split.micro_batch_size)
                    self._reporter.log_media("train", run.task.visualize(self._model, few))

    def _can_draw(self) -> bool:
        return self._run.config.media.samples > 0 and defines(self._run.task, "visualize")


def draw_set(run: Run, model: nn.Module, name: str, dataset: Any, write: Callable[[str, Any, str], None]) -> None:
    with closing(batches_of(run, name, dataset, run.config.media.samples).of_process(0, 1)) as batches:
        for batch in batches:
            if run.signals.received:
                return
            with run.accelerator.autocast():
                media = call_on(run, name, batch, partial(run.task.visualize, model))
            write(name, media, f"/{batch.number}" if batch.number else "")
