"""--view: serve the viewer between a run's steps, where nothing that it does can reach the weights."""

import dataclasses
import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from torch import Tensor, nn

from accel_train.base.errors import Interrupted, UserError
from accel_train.base.refused_pairs import RefusedPair
from accel_train.config.feedback import Feedback
from accel_train.config.schema import Config, called
from accel_train.context import Run
from accel_train.media import Viewpoint
from accel_train.model.buffer_rollback import rolled_back
from accel_train.model.modes import evaluation_mode
from accel_train.storage import layout
from accel_train.storage.checkpoints import checkpoint_name, list_checkpoints, step_of
from accel_train.task import Task
from accel_train.training.step_result import Step
from accel_train.viewing.scenes import render_layers, require_renderer, viewpoints_of
from accel_train.viewing.viewer import Viewer, import_viser

log = logging.getLogger(__name__)
Steps = Generator[Step, None, None]
TRAINING_PER_PICTURE = 5
"""For a camera at rest, training gets so many times as long as the last picture took."""


def watched(task: Task, config: Config, train: Callable[[Config], Steps]) -> Steps:
    """The steps of `train`, with the viewer served after each."""
    if config.eval_only:
        raise UserError("--view watches training. For a trained run: accel-train view RUN")
    require_renderer(task)
    import_viser()
    feedback = config._call.feedback or Feedback()
    with (
        Watcher() as watcher,
        closing(train(called(dataclasses.replace(config, view=False), feedback=feedback))) as steps,
    ):
        for step in steps:
            run = feedback.run
            run.turns.guest.step_in()  # the run seeds its generators again after the yield
            try:
                watcher.serve(run, step)
            finally:
                run.turns.guest.step_aside()
            yield step


class Watcher:
    """The first process has the viewer, and the others follow its pauses."""

    def __init__(self) -> None:
        self._viewer: Viewer | None = None
        self._run: Run | None = None
        self._version, self._next_version_at = 0, 0.0
        self._is_paused, self._next_status_at = False, 0.0
        self._saved = ""
        self._saving: Path | None = None
        """The checkpoint that Save last asked for."""

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._viewer is not None and self._run is not None:
            self._viewer.say_goodbye(_last_words(self._run, error))
            self._viewer.close()

    def serve(self, run: Run, step: Step) -> None:
        """Collective. Returns at once unless a browser waits for a picture or has paused the run."""
        is_first, self._run = self._run is None, run
        if is_first:
            if run.built.sharded_root is not None:
                raise RefusedPair("sharded viewer")
            run.peers.on_main(lambda: self._start(run, step.model))
        while True:
            is_paused, signal = run.peers.largest([float(self._attend(run, step)), float(run.signals.received)])
            if signal or not is_paused:
                return
            time.sleep(0.02)

    def _start(self, run: Run, model: nn.Module) -> None:
        with _without_trace(run, model):
            buttons = ["Stop"] if run.config.checkpoint.never else ["Save", "Stop"]
            self._viewer = Viewer(run.config.viewer, viewpoints_of(run.task, model), buttons)
        log.info(f"The viewer is at {self._viewer.url}")

    def _attend(self, run: Run, step: Step) -> bool:
        """Serve the browsers once, and return whether to stay at this step."""
        if (viewer := self._viewer) is None:
            return False
        presses = viewer.take_presses()
        if "Save" in presses:
            step._requests.update(("save", "keep"))
            self._saving = run.folder / layout.CHECKPOINTS / checkpoint_name(step.step)
        if "Stop" in presses:
            step.request_stop()
        if viewer.is_paused != self._is_paused:
            self._is_paused = not self._is_paused
            log.warning(
                f"Notice: the viewer has {'paused' if self._is_paused else 'continued'} the run at step {step.step}."
            )
        if self._is_paused or presses or time.monotonic() > self._next_version_at:
            self._version, self._next_version_at = step.step, time.monotonic() + 1
            self._next_status_at = 0.0
        if time.monotonic() > self._next_status_at or self._saving:
            self._next_status_at = time.monotonic() + 0.25
            viewer.say(self._status(step))

        def render(viewpoint: Viewpoint) -> dict[str, Tensor]:
            began = time.monotonic()
            with _without_trace(run, step.model), run.accelerator.autocast():
                layers = render_layers(run.task, step.model, viewpoint)
            now = time.monotonic()
            self._next_version_at = max(self._next_version_at, now + TRAINING_PER_PICTURE * (now - began))
            return layers

        is_last = "Stop" in presses or run.is_trained
        viewer.draw(render, self._version, is_last)
        if run.is_trained:
            viewer.say(f"Step {step.step}: trained. Evaluating and exporting.")
        # A save is written after the yield, so a paused run takes one more step.
        return self._is_paused and not presses

    def _status(self, step: Step) -> str:
        if self._saving:
            is_written = self._saving.exists()
            number = step_of(self._saving.name)
            self._saved = f"Saved step {number}, which is kept." if is_written else f"Saving step {number}."
            self._saving = None if is_written else self._saving
        state = "paused" if self._is_paused else "training"
        return f"Step {step.step} ({step.progress.fraction:.0%}), {state}\nLoss {step.loss:.4g}\n{self._saved}"


def _last_words(run: Run, error: BaseException | None) -> str:
    step = run.state.logged_step
    if run.ending.is_complete and error is None:
        return f"Finished at step {step}"
    saved = [step_of(path.name) for path in list_checkpoints(run.folder / layout.CHECKPOINTS)]
    if isinstance(error, Interrupted) and step not in saved and step - 1 in saved:
        step -= 1  # the last one was only taken for the resume to compare with
    is_saved = step in saved
    if isinstance(error, Exception) and not isinstance(error, Interrupted):
        return f"Failed after step {step}, {'saved' if is_saved else 'not saved'}: see the terminal"
    return f"Stopped at step {step}, {'saved' if is_saved else 'not saved'}"


@contextmanager
def _without_trace(run: Run, model: nn.Module) -> Iterator[None]:
    with rolled_back(run.task, model), evaluation_mode(model), run.peers.alone():
        yield
