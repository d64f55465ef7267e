"""--view: serve the viewer between a run's steps, where nothing that it does can reach the weights."""

import dataclasses
import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager

from torch import Tensor, nn

from accel_train.base.errors import UserError
from accel_train.base.refused_pairs import RefusedPair
from accel_train.config.feedback import Feedback
from accel_train.config.schema import Config, called
from accel_train.context import Run
from accel_train.media import Viewpoint
from accel_train.model.buffer_rollback import rolled_back
from accel_train.model.modes import evaluation_mode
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
        closing(Watcher()) as watcher,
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
        self._has_started = self._has_failed = False
        self._version, self._next_version_at = 0, 0.0

    def serve(self, run: Run, step: Step) -> None:
        """Collective. Returns at once unless a browser waits for a picture or has paused the run."""
        if not self._has_started:
            self._has_started = True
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
            self._viewer = Viewer(run.config.viewer, viewpoints_of(run.task, model), has_controls=True)
        log.info(f"The viewer is at {self._viewer.url}")

    def _attend(self, run: Run, step: Step) -> bool:
        """Serve the browsers once, and return whether to stay at this step."""
        if (viewer := self._viewer) is None:
            return False
        presses = viewer.take_presses()
        if "Save" in presses:
            step.request_save()
        if "Stop" in presses:
            step.request_stop()
        if viewer.is_paused or time.monotonic() > self._next_version_at:
            self._version, self._next_version_at = step.step, time.monotonic() + 1
            trouble = "\nRendering failed: see the log" if self._has_failed else ""
            viewer.say(f"Step {step.step} ({step.progress.fraction:.0%})\nLoss {step.loss:.4g}{trouble}")

        def render(viewpoint: Viewpoint) -> dict[str, Tensor]:
            began = time.monotonic()
            with _without_trace(run, step.model), run.accelerator.autocast():
                layers = render_layers(run.task, step.model, viewpoint)
            now = time.monotonic()
            self._next_version_at = max(self._next_version_at, now + TRAINING_PER_PICTURE * (now - began))
            return layers

        try:
            if not self._has_failed:
                viewer.draw(render, self._version)
        except Exception:  # a picture is not worth the run
            self._has_failed = True
            log.warning("The viewer could not render, and stays as it is. Training continues.", exc_info=True)
        return (
            viewer.is_paused and not presses
        )  # a save is written after the yield, so a paused run takes one more step

    def close(self) -> None:
        if self._viewer is not None:
            self._viewer.close()


@contextmanager
def _without_trace(run: Run, model: nn.Module) -> Iterator[None]:
    with rolled_back(run.task, model), evaluation_mode(model), run.peers.alone():
        yield
