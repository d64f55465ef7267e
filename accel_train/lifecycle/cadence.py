"""The one vote per step, in which all processes agree on the time and on what to do next."""

from dataclasses import dataclass

from accel_train.config.arithmetic import is_due, steps_between
from accel_train.context import Run
from accel_train.reporting.reporter import Reporter
from accel_train.training.step_result import Step


@dataclass(frozen=True)
class Due:
    log: bool
    save: bool


class Ballot:
    def __init__(self, run: Run, reporter: Reporter) -> None:
        self._run, self._terms = run, reporter.terms
        config, sizes = run.config, (run.config.batch_size, run.loader.epoch_length)
        self._eval_interval = steps_between("eval", config.eval.every, config.eval.every_epochs, *sizes)
        every = None if config.checkpoint.every_minutes else config.checkpoint.every
        self._save_interval = steps_between("checkpoint", every, config.checkpoint.every_epochs, *sizes)

    def vote(self, step: Step, has_save_failed: bool) -> Due:
        """Collective. Advances the clock, and notes in the run's state which evaluations are owed."""
        run, config, state = self._run, self._run.config, self._run.state
        wishes = [float(wish in step._requests) for wish in ("stop", "save", "evaluate")]
        seconds, signal, failed, stop, save, evaluate = run.peers.largest(
            [run.clock.lap(), float(run.signals.received), float(has_save_failed), *wishes]
        )
        earlier, state.seconds = state.seconds, state.seconds + seconds
        run.stop_signal, run.is_stopping = int(signal), bool(signal or stop)
        self._terms.check()

        is_last = run.is_trained
        validate = is_last or is_due(state.step, self._eval_interval)
        draw = is_last or (is_due(state.step, config.media.val_every) if config.media.val_every else validate)
        owed = {
            "validate": validate,
            "validate on request": evaluate and not validate,
            "draw": draw or evaluate,
            "test": is_due(state.step, config.eval.test_every) and not is_last,  # the end has its own test
        }
        state.owed = [what for what, is_owed in owed.items() if is_owed]

        minutes = config.checkpoint.every_minutes
        is_time = minutes is not None and state.seconds // (60 * minutes) > earlier // (60 * minutes)
        is_periodic = (
            is_time or is_due(state.step, self._save_interval) or is_due(state.step, config.checkpoint.keep_every)
        )
        # A string of skipped steps must not push the last good checkpoint out. A lone one does no harm.
        is_periodic = is_periodic and state.skipped_in_a_row < 2 and not self._terms.are_in_doubt()
        # A failed save is raised by the next one, on every process.
        return Due(log=is_last or is_due(state.step, config.log.every), save=bool(is_periodic or save or failed))
