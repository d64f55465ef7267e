"""Give the loop each step's batch, and the caller its turn after it."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from accel_train.base.errors import Interrupted, UserError
from accel_train.base.seeding import generators_kept
from accel_train.context import Run, Stage
from accel_train.data.changing_data import ChangingData
from accel_train.data.step_batch import StepBatch
from accel_train.data.train_loader import MicroBatch
from accel_train.lifecycle.finishing import interruption
from accel_train.lifecycle.note_taking import Notes
from accel_train.runtime.prepared import Prepared
from accel_train.task import defines
from accel_train.training.step_result import Step
from accel_train.training.weighing import refuse_empty_micro_batch

MOST_SECONDS_AFTER_SIGNAL = 10.0
"""A launch whose steps take longer leaves at once: its scheduler will not wait."""


class Stepper:
    """What stands behind `Run.batches_until_done` and `Run.paused`. Every method is collective.

    After a signal, no later step exists for a resume to be compared with. So the launch saves, and takes one more.
    That step is noted and not saved: the resume takes it back, as after a kill.
    """

    def __init__(self, run: Run, prepared: Prepared, notes: Notes, save_for_signal: Callable[[], bool]) -> None:
        self._run, self._prepared, self._notes, self._save_for_signal = run, prepared, notes, save_for_signal
        self._interruption: Interrupted | None = None
        """Raised after the step that follows a signal."""
        self._loads_late = defines(run.task, "before_step")
        self._unloaded: StepBatch | None = None
        may_change = self._loads_late or defines(run.task, "after_step")
        self._changing = ChangingData(run.loader, run.data, run.rules) if may_change else None

    def batches(self) -> Iterator[Sequence[MicroBatch]]:
        run, state = self._run, self._run.state
        load = partial(self._load_late if self._loads_late else self._load, self._start_loading())
        while not run.is_trained and (not run.ending.is_stopping or self._takes_step_after_signal()):
            self._prepared.refuse_late_additions()
            run.signals.take_back()
            run.turns.watchdog.begin_step(state.logged_step + 1)
            step = run.cycle.step = state.step
            micro_batches = StepBatch(load, run.loader, next_step=step + 1 if step + 1 != run.total_steps else None)
            if self._loads_late:
                self._unloaded = micro_batches
            else:
                micro_batches.loaded()
            run.seed("step", step)  # for what an edited loop draws
            run.cycle.stage = Stage.BEGUN
            yield micro_batches
            if not run.accelerator.sync_gradients:
                raise UserError(
                    "The step ended in the middle of an accumulation, so Accelerate passes over optimizer.step(). "
                    "Enter accelerator.accumulate once per micro-batch, with all models: accumulate(objective, other)."
                )
            if state.step != step + 1:
                raise UserError(
                    f"The loop went from step {step} to step {state.step} on one batch. Batches are addressed by "
                    "step, so a resume would read other data. Raise run.state.step by exactly 1 for each batch: to "
                    "pass over one, leave out optimizer.step() instead of using `continue`."
                )
        run.turns.watchdog.begin_other_work()

    def _start_loading(self) -> Iterator[list[MicroBatch]]:
        run = self._run
        run.loader.rewind_held_out()
        run.eval_workers.start()
        loaded: Iterator[list[MicroBatch]]
        loaded = run.cleanup.enter_context(closing(run.loader.steps(run.state.step, run.device)))
        resumes_stream = run.loader.stream is not None and run.state.step and not (run.is_trained or run.is_stopping)
        if resumes_stream and not self._loads_late:
            # A stream is read again up to its position. That is not training time, and a signal ends it at once.
            loaded = itertools.chain([next(loaded)], loaded)
        run.peers.wait()
        run.signals.has_work_to_save = True
        run.clock.lap()
        return loaded

    def _load(self, loaded: Iterator[list[MicroBatch]]) -> list[MicroBatch]:
        run, began = self._run, time.perf_counter()
        micro_batches = self._load_changing(self._changing, loaded) if self._changing else next(loaded)
        run.clock.add_wait_for_data(time.perf_counter() - began)
        if run.built.needs_equal_passes:
            refuse_empty_micro_batch(run, micro_batches)
        self._notes.begin_step(micro_batches)
        run.loader.count_as_read()
        return micro_batches

    def _load_late(self, loaded: Iterator[list[MicroBatch]]) -> list[MicroBatch]:
        with generators_kept(self._run.device):  # an edited loop may be in the middle of its draws
            return self._load(loaded)

    def _load_changing(self, changing: ChangingData, loaded: Iterator[list[MicroBatch]]) -> list[MicroBatch]:
        run, step = self._run, self._run.cycle.step
        if changing.are_workers_outdated():
            run.loader.start(step, run.device, workers=0)
        micro_batches = next(loaded)
        run.ending.failure = run.ending.failure or changing.find_stale_samples(step, micro_batches)
        changing.accept_changes()
        return micro_batches

    def paused(self, step: Step) -> "Stepper":
        """End the step. Within the context that this returns, the caller has its turn."""
        run, self._step = self._run, step
        if self._unloaded is not None:  # a loop may have passed over it
            self._unloaded.loaded()
            self._unloaded = None  # it refers back to this object, and the cycle would keep the model alive
        self._prepared.refuse_unsaved_loader(run.rules, run.config.checkpoint.never)
        self._notes.end_step()
        if self._interruption:
            raise self._interruption
        if run.state.step == run.cycle.step + 1:
            run.cycle.stage = Stage.BETWEEN_STEPS
        return self

    def __enter__(self) -> None:
        self._turn_began = time.perf_counter()
        self._run.turns.hand_over()

    def __exit__(self, kind: Any, *_: object) -> bool:
        run = self._run
        run.turns.take_over()
        run.clock.leave_out(time.perf_counter() - self._turn_began)
        run.signals.take_back()
        run.seed("between steps", run.state.step)
        if kind is GeneratorExit:
            run.ending.is_closed = True
            self._step.request_stop()
        return kind is GeneratorExit

    def _takes_step_after_signal(self) -> bool:
        run, ending = self._run, self._run.ending
        if self._interruption:  # a loop that has no `paused`
            raise self._interruption
        is_quick = ending.seconds_of_last_step <= MOST_SECONDS_AFTER_SIGNAL
        if not (ending.signal and run.config._call.is_command and is_quick and self._save_for_signal()):
            return False
        self._interruption = interruption(run)
        run.cleanup.push(self._leave_as_stopped)
        return True

    def _leave_as_stopped(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The run is saved, whatever went wrong in that step. The resume will run into it again."""
        if isinstance(error, Exception) and self._interruption:
            self._run.ending.is_stopping = False  # the other processes may be anywhere, so none waits for them
            raise self._interruption from None
