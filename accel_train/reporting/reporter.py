"""The one part through which the loop reports."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, SupportsFloat

from torch import nn

from accel_train.base.errors import UserError
from accel_train.base.files import FileNames
from accel_train.context import Run
from accel_train.diagnostics.watching import Diagnostics
from accel_train.optim.combined import unwrapped
from accel_train.reporting import overview
from accel_train.reporting.accelerator_log import RunTracker, numbers_and_media
from accel_train.reporting.console import Console, format_metrics
from accel_train.reporting.history import History
from accel_train.reporting.media_files import write_media
from accel_train.reporting.profiling import NOTHING, Profiler
from accel_train.reporting.trackers import Trackers, plain_hyperparameters
from accel_train.reporting.window import Window, name_terms
from accel_train.runtime.memory import peak_memory
from accel_train.storage import layout, own_files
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
        self.window, self.trackers = Window(), Trackers(run)
        self._profiler, self._media_folders = Profiler(run), FileNames()
        self._diagnostics = Diagnostics(run, model, self._optimizer)
        self.terms = self._diagnostics.terms
        self._weights: Mapping[str, float] = {}
        self._options: Mapping[str, SupportsFloat] = {}
        self._samples, self._logged = 0, (run.state.step, run.state.seconds)
        self._early: list[tuple[Mapping[str, Any], int | None]] | None = []
        """What is logged before the files are open."""
        run.accelerator.trackers.append(RunTracker(self._add_own))

    def open(self) -> None:
        """Cut the history back to the checkpoint, and start to write. `Checkpoints.restore` calls this."""
        run = self._run
        run.cleanup.callback(self.trackers.close)
        run.cleanup.callback(self._profiler.close)
        if run.peers.is_main:
            log.info(overview.headline(run, self._model))
            self._console = Console(run)
            run.cleanup.callback(self._console.close)
            self._files = run.cleanup.enter_context(ExitStack())
            run.writes.do(partial(self._open_files, run.state.logged_step, overview.describe_launch(run)))
        early, self._early = self._early or [], None
        if run.checkpoint is None:  # a resumed run has them from its first launch
            for values, step in early:
                self._add_own(values, step)

    def _open_files(self, step: int, launch: dict[str, Any]) -> None:
        run, checkpoint, phase = self._run, self._run.checkpoint, self._run.config._call.phase
        self.trackers.start()
        if checkpoint:
            self.history = History(run.top, step, checkpoint.manifest["history"], checkpoint.path)
        else:
            self.history = History(run.top, step, phase.history_mark if phase else None, None)
        self._files.callback(self.history.close)
        summary = overview.model_summary(self._model, self._optimizer)
        log.debug(summary)
        name = f"model-{run.phase}.txt" if run.phase else "model.txt"
        own_files.write_text(run.top / layout.LOGS / name, summary, run.top)
        update_record(run.top, launches=[*read_record(run.top).get("launches", []), launch])
        if run.built.started_from:
            update_record(run.folder, started_from=run.built.started_from)

    def state_dict(self) -> dict[str, Any]:
        """Return the open logging window, and the weights and options that go with it."""
        return {"window": dict(self.window.sums), "weights": dict(self._weights), "scheduled": self.rates()}

    def load_state_dict(self, state: Mapping[str, Any], windows: list[Any]) -> None:
        """Take back what `state_dict` gave, with the windows that this process takes over."""
        self._weights, self._options = state["weights"], state["scheduled"]
        for sums in windows:
            self.window.merge(sums)

    def rates(self) -> dict[str, float]:
        """Return the rates and other scheduled options that the last step used."""
        return {name: float(value) for name, value in self._options.items()}

    def section(self, name: str) -> AbstractContextManager[Any]:
        """Return a context that has this name in the trace of --profile."""
        return self._profiler.section(name) if self._run.config.profile else NOTHING

    def add(self, outcome: Outcome) -> None:
        """Add a step to the window, once it is counted. Collective."""
        self.latest, self._weights, self._options = outcome, outcome.weights, self._optimizer.options.used()
        for micro in outcome.micro_batches:
            self._samples += micro.size
        sums = {"steps": (1.0, 1.0)}
        if outcome.is_finite:
            share = 1 / self._run.peers.count  # so that each step weighs the same, should that count change
            for name, mean in (("loss", outcome.loss), *outcome.norms.items()):
                sums[name] = (mean * share, share)
            for name, pair in outcome.sums.items():
                sums[TERM + name] = pair
        self.window.merge(sums)
        self._diagnostics.after_step(outcome)
        if self._run.config.profile:
            self._profiler.after_step()

    def log_training(self) -> None:
        """Log the means of all steps since the last record, over all processes. Collective."""
        run, everyone = self._run, Window()
        waited = run.clock.take_wait_for_data()
        self._diagnostics.after_record(run.state.seconds - self._logged[1], waited)
        speed = (self._samples, waited, peak_memory(run.device) / 1e9)
        windows, speeds = zip(*run.peers.gather((self.window.sums, speed)), strict=True)
        self.window.sums, self._samples = {}, 0
        for sums in windows:
            everyone.merge(sums)
        means = everyone.means()
        if not means.pop("steps", None):
            return
        terms = {name.removeprefix(TERM): means.pop(name) for name in sorted(means) if name.startswith(TERM)}
        own = self.rates() | {
            f"weight/{term}": self._weights[term] for term in run.loss_schedules if term in self._weights
        }
        own["skipped_steps"] = run.state.skipped_steps
        if run.accelerator.scaler:
            own["loss_scale"] = run.accelerator.scaler.get_scale() * run.peers.count
        metrics = means | name_terms(terms, self._weights, taken={*means, *own}) | own
        metrics = {f"train/{name}": value for name, value in metrics.items()}
        self._remember(metrics, run.state.logged_step)
        samples, waits, memories = zip(*speeds, strict=True)
        metrics |= self._performance(sum(samples), max(waits), max(memories))
        self._write(metrics, run.state.logged_step)
        if run.peers.is_main:
            is_loss_alone = len(terms) == 1 and all(self._weights.get(term, 1) == 1 for term in terms)
            self._console.show_training(metrics, {} if is_loss_alone else terms)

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
        self._add_media(media, step)
        return numbers

    def _remember(self, metrics: Mapping[str, Any], step: int) -> None:
        self._run.state.metrics |= metrics
        self._run.state.metric_steps |= dict.fromkeys(metrics, step)

    def _write(self, metrics: Mapping[str, Any], step: int) -> None:
        if self._run.peers.is_main:
            self._run.writes.do(partial(self._write_record, dict(metrics), step))

    def _write_record(self, metrics: Mapping[str, Any], step: int) -> None:
        run = self._run
        if run.ending.failure:
            return
        try:
            self.history.add(step, ({"phase": run.phase} if run.phase else {}) | dict(metrics))
        except OSError as error:
            run.ending.failure = UserError(
                f"Cannot write to {run.top / layout.HISTORY} or {layout.TENSORBOARD}/: {error.strerror}. "
                "Free some space or fix the cause, then run the same command."
            )
        self.trackers.add(step, metrics)

    def log_media(self, prefix: str, media: Any, suffix: str = "") -> None:
        """Log `{name: Image, Video, Figure, Mesh or Text}` as `prefix/name`. Only the main process's are written."""
        if not isinstance(media, Mapping):
            raise UserError(f"visualize must return {{name: accel_train.Image(...)}}, not {type(media).__name__}.")
        self._add_media({f"{prefix}/{name}{suffix}": item for name, item in media.items()}, self._run.state.logged_step)

    def _add_media(self, media: Mapping[str, Any], step: int) -> None:
        if self._run.peers.is_main:
            for tag, item in media.items():
                self._run.writes.do(partial(self._write_media, tag, item, step))

    def _write_media(self, tag: str, item: Any, step: int) -> None:
        path, summary = write_media(self._run.top, self._media_folders, tag, step, item, self._run.config.media)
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
