"""The loop's one door to all reporting."""

import logging
import resource
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_train.base.atomic_files import write_text
from accel_train.base.errors import UserError
from accel_train.context import Run
from accel_train.optim.combined import Optimizers
from accel_train.reporting import overview
from accel_train.reporting.console import Console, format_figures
from accel_train.reporting.history import History
from accel_train.reporting.media_files import write_media
from accel_train.reporting.profiling import Profiler
from accel_train.reporting.term_names import TermNames
from accel_train.reporting.trackers import Trackers, plain_hyperparameters
from accel_train.reporting.window import Window, name_terms
from accel_train.storage.run_folder import read_record, update_record
from accel_train.training.step_result import Outcome

log = logging.getLogger(__name__)

TERM = "term:"  # keeps a term's name apart from the window's other entries


class Reporter:
    """Every process adds to its own window; only the main one writes."""

    def __init__(self, run: Run, model: nn.Module, optimizers: Optimizers) -> None:
        self._run, self._optimizers = run, optimizers
        self.window, self.terms, self.trackers = Window(), TermNames(run), Trackers(run)
        self._profiler = Profiler(run)
        self.section = self._profiler.section
        self._weights: Mapping[str, float] = {}
        self._logged = (run.state.step, run.state.seconds)
        run.cleanup.callback(self.trackers.close)
        run.cleanup.callback(self._profiler.close)
        if not run.peers.is_main:
            return
        self.history = self._open_history()
        run.cleanup.callback(self.history.close)
        log.info(overview.headline(run, model))
        summary = overview.model_summary(model, optimizers)
        log.debug(summary)
        write_text(run.top / "logs" / (f"model-{run.phase}.txt" if run.phase else "model.txt"), summary)
        update_record(run.top, launches=[*read_record(run.top).get("launches", []), overview.describe_launch(run)])
        self._console = Console(run)
        run.cleanup.callback(self._console.close)

    def _open_history(self) -> History:
        run, checkpoint, phase = self._run, self._run.checkpoint, self._run.config._phase
        if checkpoint:
            return History(
                run.top, run.state.logged_step, checkpoint.manifest["history"], checkpoint.path / "metrics.jsonl"
            )
        return History(run.top, run.state.logged_step, phase.history_mark if phase else None, None)

    def state_dict(self) -> dict[str, Any]:
        """The open logging window, and the scheduled values that go with it."""
        return {
            "window": dict(self.window.sums),
            "weights": dict(self._weights),
            "scheduled": dict(self._optimizers.scheduled),
        }

    def load_state_dict(self, state: Mapping[str, Any], windows: list[Any]) -> None:
        self._weights, self._optimizers.scheduled = state["weights"], state["scheduled"]
        for sums in windows:
            self.window.merge(sums)

    def add(self, outcome: Outcome) -> None:
        self.terms.seen.update(outcome.sums)
        self.terms.counted.update(outcome.counted)
        self._weights = outcome.weights
        self.window.merge({"steps": (1.0, 1.0)})
        if outcome.is_finite:
            share = 1 / self._run.peers.count  # so that each step weighs the same, should that count change
            means = {"loss": outcome.loss} | outcome.norms
            self.window.merge({name: (mean * share, share) for name, mean in means.items()})
            self.window.merge({TERM + name: pair for name, pair in outcome.sums.items()})
        self._profiler.after_step()

    def log_training(self) -> None:
        """Collective. The means since the last record, over all processes."""
        run, everyone = self._run, Window()
        parts = run.peers.gather((self.window.sums, run.seconds_waiting, _peak_memory_gb(run.accelerator.device)))
        self.window.sums, run.seconds_waiting = {}, 0.0
        for sums, _, _ in parts:
            everyone.merge(sums)
        means = everyone.means()
        if not means.pop("steps", None):
            return
        terms = {name.removeprefix(TERM): means.pop(name) for name in sorted(means) if name.startswith(TERM)}
        figures = means | name_terms(terms, self._weights) | self._optimizers.scheduled
        figures |= {
            f"weight/{term}": self._weights[term] for term in run.config.loss_schedules if term in self._weights
        }
        figures["skipped_steps"] = run.state.skipped_steps
        if run.accelerator.scaler:
            figures["loss_scale"] = run.accelerator.scaler.get_scale()
        figures = {f"train/{name}": value for name, value in figures.items()}
        run.state.figures |= figures
        figures |= self._performance(max(part[1] for part in parts), max(part[2] for part in parts))
        self._write(figures)
        if run.peers.is_main:
            self._console.show_training(figures)

    def _performance(self, seconds_waiting: float, memory_gb: float) -> dict[str, float]:
        run, state = self._run, self._run.state
        steps, seconds = max(1, state.step - self._logged[0]), max(1e-9, state.seconds - self._logged[1])
        self._logged = (state.step, state.seconds)
        return {
            "perf/steps_per_second": steps / seconds,
            "perf/samples_per_second": steps * run.config.batch_size / seconds,
            "perf/data_wait_share": min(1.0, seconds_waiting / seconds),
            "perf/peak_memory_gb": memory_gb,
            "perf/seconds": state.seconds,
            "perf/seconds_left": 0.0 if run.is_trained else state.seconds * (1 - run.fraction) / run.fraction,
        }

    def log_evaluation(self, figures: Mapping[str, float]) -> None:
        if figures:
            self._run.state.figures |= figures
            self._write(figures)
            log.info(f"step {self._run.state.logged_step}  {format_figures(figures)}")

    def log_gradients(self, figures: Mapping[str, float]) -> None:
        """They are measured before the step is counted."""
        if figures:
            self._write(figures, ahead=1)

    def _write(self, figures: Mapping[str, Any], ahead: int = 0) -> None:
        run = self._run
        if run.peers.is_main:
            self.history.add(run.state.logged_step + ahead, ({"phase": run.phase} if run.phase else {}) | dict(figures))
            self.trackers.add(run.state.logged_step + ahead, figures)

    def log_media(self, prefix: str, media: Any, suffix: str = "") -> None:
        """On the main process."""
        run = self._run
        if not isinstance(media, Mapping):
            raise UserError(f"visualize must return {{name: accel_train.Image(...)}}, not {type(media).__name__}.")
        for name, item in media.items():
            tag, step = f"{prefix}/{name}{suffix}", run.state.logged_step
            path, summary = write_media(run.top / "media", tag, step, item, run.config.media)
            if summary is not None:
                self.history.add_summary(step, summary)
            self.trackers.add_media(step, tag, item, path)

    def conclude(self, results: Mapping[str, Any]) -> None:
        """On the main process."""
        from torch.utils.tensorboard.summary import hparams

        self._console.close()
        self.trackers.add_models()
        scores = {name: value for name, value in results.items() if name.startswith(("val/", "test/"))}
        for summary in hparams(plain_hyperparameters(self._run.identity["settings"]), scores):
            self.history.add_summary(self._run.state.logged_step, summary)


def _peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if sys.platform == "linux":  # where getrusage would give the parent's peak if that was higher
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
