"""The loop's one door to all reporting."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from accel_train.base.atomic_files import FileNames, write_text
from accel_train.base.errors import UserError
from accel_train.context import Run
from accel_train.optim.combined import unwrapped
from accel_train.reporting import overview
from accel_train.reporting.accelerator_log import RunTracker, numbers_and_media
from accel_train.reporting.console import Console, format_metrics
from accel_train.reporting.history import History
from accel_train.reporting.media_files import write_media
from accel_train.reporting.profiling import Profiler
from accel_train.reporting.spikes import Spikes
from accel_train.reporting.stragglers import Stragglers
from accel_train.reporting.term_names import TermNames
from accel_train.reporting.trackers import Trackers, plain_hyperparameters
from accel_train.reporting.unserved_methods import warn_of_unserved_methods
from accel_train.reporting.window import Window, name_terms
from accel_train.runtime.memory import peak_memory
from accel_train.storage import layout
from accel_train.storage.run_folder import read_record, update_record
from accel_train.training.step_result import Outcome

log = logging.getLogger(__name__)

TERM = "term:"  # keeps a term's name apart from the window's other entries


class Reporter:
    """Writes metrics and media, also those of `accelerator.log`, to metrics.jsonl, TensorBoard and trackers.

    Every process adds to its own window of steps; only the main one writes.
    """

    def __init__(self, run: Run, model: nn.Module, optimizers: Any) -> None:
        self._run, self._model, self._optimizer = run, model, unwrapped(optimizers)
        self.window, self.terms, self.trackers = Window(), TermNames(run, self._optimizer), Trackers(run)
        self._profiler, self._media_folders = Profiler(run), FileNames()
        self._spikes, self._stragglers = Spikes(run), Stragglers()
        self._weights: Mapping[str, float] = {}
        self._options: dict[str, float] = {}
        self._samples, self._logged = 0, (run.state.step, run.state.seconds)
        self._early: list[tuple[Mapping[str, Any], int | None]] | None = []
        """What is logged before the files are open."""
        run.accelerator.trackers.append(RunTracker(self._add_own))

    def open(self) -> None:
        """Cut the history back to the checkpoint, and start to write. `Checkpoints.restore` calls this."""
        run = self._run
        run.cleanup.callback(self.trackers.close)
        run.cleanup.callback(self._profiler.close)
        self.trackers.start()
        if run.peers.is_main:
            self.history = self._open_history()
            run.cleanup.callback(self.history.close)
            log.info(overview.headline(run, self._model))
            summary = overview.model_summary(self._model, self._optimizer)
            log.debug(summary)
            write_text(run.top / layout.LOGS / (f"model-{run.phase}.txt" if run.phase else "model.txt"), summary)
            update_record(run.top, launches=[*read_record(run.top).get("launches", []), overview.describe_launch(run)])
            self._console = Console(run)
            run.cleanup.callback(self._console.close)
        early, self._early = self._early or [], None
        for values, step in early if run.checkpoint is None else ():  # a resumed run has them from its first launch
            self._add_own(values, step)

    def _open_history(self) -> History:
        run, checkpoint, phase = self._run, self._run.checkpoint, self._run.config._phase
        if checkpoint:
            return History(run.top, run.state.logged_step, checkpoint.manifest["history"], checkpoint.path)
        return History(run.top, run.state.logged_step, phase.history_mark if phase else None, None)

    def state_dict(self) -> dict[str, Any]:
        """Return the open logging window, and the weights and options that go with it."""
        return {"window": dict(self.window.sums), "weights": dict(self._weights), "scheduled": dict(self._options)}

    def load_state_dict(self, state: Mapping[str, Any], windows: list[Any]) -> None:
        """Take back what `state_dict` gave, with the windows that this process takes over."""
        self._weights, self._options = state["weights"], state["scheduled"]
        for sums in windows:
            self.window.merge(sums)

    def section(self, name: str) -> AbstractContextManager[Any]:
        """Return a context that has this name in the trace of --profile."""
        return self._profiler.section(name)

    def add(self, outcome: Outcome) -> None:
        """Add a step to the window, once it is counted. Collective."""
        self._weights, self._options = outcome.weights, self._optimizer.options.take_used()
        self._samples += sum(micro.size for micro in outcome.micro_batches)
        self.window.merge({"steps": (1.0, 1.0)})
        if outcome.is_finite:
            share = 1 / self._run.peers.count  # so that each step weighs the same, should that count change
            means = {"loss": outcome.loss} | outcome.norms
            self.window.merge({name: (mean * share, share) for name, mean in means.items()})
            self.window.merge({TERM + name: pair for name, pair in outcome.sums.items()})
        self._spikes.add(outcome)
        self.terms.add(outcome)
        if outcome.should_apply and self._run.trace.is_first("unserved methods"):
            warn_of_unserved_methods(self._run)
        self._profiler.after_step()

    def log_training(self) -> None:
        """Log the means of all steps since the last record, over all processes. Collective."""
        run, everyone = self._run, Window()
        if run.is_trained:
            self.terms.conclude()
        speed = (self._samples, run.clock.take_wait_for_data(), peak_memory(run.accelerator.device) / 1e9)
        parts = run.peers.gather((self.window.sums, speed, run.clock.take_own_work(), self._spikes.take()))
        windows, speeds, own_work, spikes = zip(*parts, strict=True)
        self._spikes.announce(spikes)
        self.window.sums, self._samples = {}, 0
        for sums in windows:
            everyone.merge(sums)
        means = everyone.means()
        if not means.pop("steps", None):
            return
        terms = {name.removeprefix(TERM): means.pop(name) for name in sorted(means) if name.startswith(TERM)}
        own = self._options | {
            f"weight/{term}": self._weights[term] for term in run.loss_schedules if term in self._weights
        }
        own["skipped_steps"] = run.state.skipped_steps
        if run.accelerator.scaler:
            own["loss_scale"] = run.accelerator.scaler.get_scale()
        metrics = means | name_terms(terms, self._weights, taken={*means, *own}) | own
        metrics = {f"train/{name}": value for name, value in metrics.items()}
        self._remember(metrics, run.state.logged_step)
        samples, waits, memories = zip(*speeds, strict=True)
        self._stragglers.compare(own_work, waits, run.state.seconds - self._logged[1])
        metrics |= self._performance(sum(samples), max(waits), max(memories))
        self._write(metrics, run.state.logged_step)
        if run.peers.is_main:
            self._console.show_training(metrics)

    def _performance(self, samples: int, seconds_waiting: float, memory_gb: float) -> dict[str, float]:
        run, state = self._run, self._run.state
        steps, seconds = max(1, state.step - self._logged[0]), max(1e-9, state.seconds - self._logged[1])
        self._logged = (state.step, state.seconds)
        return {
            "perf/steps_per_second": steps / seconds,
            "perf/samples_per_second": samples / seconds,
            "perf/data_wait_share": min(1.0, seconds_waiting / seconds),
            "perf/peak_memory_gb": memory_gb,
            "perf/seconds": state.seconds,
            "perf/seconds_left": 0.0 if run.is_trained else state.seconds * (1 - run.fraction) / run.fraction,
        }

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Log these metrics at this step, and print them. Those of the last step become the run's results."""
        if numbers := self._add_own(metrics, None):
            log.info(f"step {self._run.state.logged_step}  {format_metrics(numbers)}")

    log_evaluation = log  # the name that copies of the first loop know

    def log_gradients(self, metrics: Mapping[str, float]) -> None:
        """Log what `GradientAnalysis` has measured, under the step that is being taken."""
        if metrics:
            self._write(metrics, self._run.state.logged_step + 1)

    def _add_own(self, values: Mapping[str, Any], step: int | None) -> dict[str, Any]:
        if self._early is not None:
            self._early.append((values, step))
            return {}
        numbers, media = numbers_and_media(values)
        step = self._run.state.logged_step if step is None else int(step)
        if numbers:
            self._remember(numbers, step)
            self._write(numbers, step)
        for tag, item in media.items() if self._run.peers.is_main else ():
            self._write_media(tag, item, step)
        return numbers

    def _remember(self, metrics: Mapping[str, Any], step: int) -> None:
        self._run.state.metrics |= metrics
        self._run.state.metric_steps |= dict.fromkeys(metrics, step)

    def _write(self, metrics: Mapping[str, Any], step: int) -> None:
        run = self._run
        if not run.peers.is_main or run.trace.failure:
            return
        try:
            self.history.add(step, ({"phase": run.phase} if run.phase else {}) | dict(metrics))
        except OSError as error:
            run.trace.failure = UserError(
                f"Cannot write to {run.top / layout.HISTORY} or {layout.TENSORBOARD}/: {error.strerror}. "
                "Free some space or mend the cause, then run the same command."
            )
        self.trackers.add(step, metrics)

    def log_media(self, prefix: str, media: Any, suffix: str = "") -> None:
        """Log `{name: Image, Video, Figure, Mesh or Text}` as `prefix/name`. Only the main process's are written."""
        if not isinstance(media, Mapping):
            raise UserError(f"visualize must return {{name: accel_train.Image(...)}}, not {type(media).__name__}.")
        for name, item in media.items() if self._run.peers.is_main else ():
            self._write_media(f"{prefix}/{name}{suffix}", item, self._run.state.logged_step)

    def _write_media(self, tag: str, item: Any, step: int) -> None:
        path, summary = write_media(
            self._run.top / layout.MEDIA / self._media_folders.of(tag), tag, step, item, self._run.config.media
        )
        if summary is not None:
            self.history.add_summary(step, summary)
        self.trackers.add_media(step, tag, item, path)

    def conclude(self, results: Mapping[str, Any]) -> None:
        """Hand the results to TensorBoard and the models to the trackers. On the main process."""
        from torch.utils.tensorboard.summary import hparams

        self._console.close()
        self.trackers.add_models()
        scores = {name: value for name, value in results.items() if name.startswith(("val/", "test/"))}
        for summary in hparams(plain_hyperparameters(self._run.identity["settings"]), scores):
            self.history.add_summary(self._run.state.logged_step, summary)
