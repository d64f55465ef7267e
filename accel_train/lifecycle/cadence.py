"""What is due after each step. All processes agree on it, since their clocks, signals and callers differ."""

from dataclasses import dataclass
from fractions import Fraction

from accel_train.config.arithmetic import is_due
from accel_train.context import Run
from accel_train.lifecycle.checkpointing import Checkpoints
from accel_train.reporting.reporter import Reporter
from accel_train.training.guard import skips_in_a_row
from accel_train.training.step_result import Step


@dataclass
class Due:
    """What the loop should do before its next step."""

    log: bool = False
    validate: bool = False
    is_extra: bool = False
    """The validation is that of --eval.at-start, or was requested: it cannot be the best, nor a stall."""
    visualize: bool = False
    visualize_training: bool = False
    test: bool = False
    save: bool = False


class Cadence:
    """Says what is due, from the step, the config and the caller's requests. It does none of it."""

    def __init__(self, run: Run, reporter: Reporter, checkpoints: Checkpoints) -> None:
        self._run, self._terms, self._checkpoints = run, reporter.terms, checkpoints
        for group in ("eval", "checkpoint"):  # refuses a stream without epochs now, and not after the first step
            self._is_interval_over(group, 1)

    def at_start(self) -> Due:
        """Return what is due before the first step: --eval.at-start, or what a signal cut short at the checkpoint."""
        run = self._run
        if run.checkpoint is None:
            return Due(validate=run.config.eval.at_start, is_extra=True, visualize=run.config.eval.at_start)
        return Due(log=run.is_trained, **self._evaluations(run.is_trained, is_requested=False))

    def agree(self, step: Step) -> Due:
        """Return what is due after this step. Collective: it also settles the training time, and whether to stop."""
        run, config, state, requests = self._run, self._run.config, self._run.state, step._requests
        own = [run.clock.lap(), run.signals.received, self._checkpoints.has_failed]
        own += ["stop" in requests, "save" in requests, "evaluate" in requests, "keep" in requests]
        seconds, signal, failed, stop, save, evaluate, keep = run.peers.largest(own)
        if keep:
            state.kept_step = state.step
        earlier, state.seconds = state.seconds, state.seconds + seconds
        run.ending.seconds_of_last_step = seconds
        if signal or stop:
            run.ending.stop(int(signal))

        if minutes := config.checkpoint.every_minutes:
            is_periodic = state.seconds // (60 * minutes) > earlier // (60 * minutes)
        else:
            is_periodic = self._is_interval_over("checkpoint", state.step)
        is_periodic = is_periodic and not run.writes.is_held  # an edit is on trial for one more step
        is_periodic |= is_due(state.step, config.checkpoint.keep_every)
        # A string of skipped steps must not push the last good checkpoint out. A lone one does no harm.
        is_periodic = is_periodic and skips_in_a_row(state) < 2 and not self._terms.are_in_doubt()
        is_last, train_every = run.is_trained, config.media.train_every
        return Due(
            log=is_last or is_due(state.step, config.log.every),
            visualize_training=train_every is not None and (is_last or is_due(state.step, train_every)),
            save=bool(is_periodic or save or failed),  # a failed save is raised by the next one, on every process
            **self._evaluations(is_last, is_requested=bool(evaluate)),
        )

    def _evaluations(self, is_last: bool, is_requested: bool) -> dict[str, bool]:
        config, state = self._run.config, self._run.state
        validate = is_last or self._is_interval_over("eval", state.step)
        visualize = is_due(state.step, config.media.val_every) if config.media.val_every else validate
        return {
            "validate": (validate and state.validated_step != state.step) or is_requested,
            "is_extra": not validate,
            "visualize": visualize or is_requested,
            "test": is_due(state.step, config.eval.test_every) and state.tested_step != state.step,
        }

    def _is_interval_over(self, group: str, step: int) -> bool:
        settings, loader = getattr(self._run.config, group), self._run.loader
        if settings.every_epochs is None:
            return is_due(step, settings.every)
        flag, interval = f"--{group}.every-epochs", Fraction(str(settings.every_epochs))
        return loader.epochs_before(step, flag) // interval > loader.epochs_before(step - 1, flag) // interval
