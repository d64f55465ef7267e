"""The learning rate and other options of each step: by the flags' schedules, or by the task's torch schedulers."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from accel_train.base.errors import UserError
from accel_train.config.best_metric import key_of_best
from accel_train.config.conversion import to_plain
from accel_train.context import Run
from accel_train.optim.combined import unwrapped
from accel_train.task import Progress, defines

SET_BY_SCHEDULERS = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas", "base_momentum", "max_momentum")


class Schedules:
    """Sets the optimizer's options for each step. The task's schedulers are saved through the Accelerator."""

    def __init__(self, run: Run, optimizer: Any) -> None:
        self._run, self._optimizer = run, unwrapped(optimizer)
        self._steps = 0
        """How often the schedulers have been stepped."""
        self._build()
        self._first_values = self._values()
        if any(scheduler is not None for scheduler in self._schedulers):
            run.accelerator.register_for_checkpointing(self)

    def _build(self) -> None:
        run, self._members = self._run, self._optimizer.members
        self._rates = [[str(group.get("lr")) for group in member.param_groups] for member in self._members]
        is_defined = defines(run.task, "build_scheduler")
        self._schedulers = [self._ask_task(member) if is_defined else None for member in self._members]
        self._forms = [repr(to_plain(scheduler and scheduler.state_dict())) for scheduler in self._schedulers]
        self._stepped = [s for s in self._schedulers if s is not None and not isinstance(s, ReduceLROnPlateau)]
        for member, scheduler in self._pairs():
            if scheduler is not None:
                self._optimizer.options.leave_to_scheduler(member)

    def _ask_task(self, optimizer: Any) -> Any:
        run = self._run
        try:
            scheduler = run.task.build_scheduler(optimizer, run.total_steps)
        except (TypeError, ValueError) as error:
            if run.total_steps is not None:
                raise
            raise UserError(
                f"build_scheduler failed with total_steps None, as a length in --minutes has it ({error}). "
                "Give the length in --steps or --epochs."
            ) from error
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise UserError(
                f"build_scheduler gave a {type(scheduler).__name__}, and must give one torch scheduler for the "
                "optimizer that it is given, or None. Join several with SequentialLR or ChainedScheduler."
            )
        if isinstance(scheduler, ReduceLROnPlateau) and not (run.config.eval.best or run.is_trial):
            raise UserError("ReduceLROnPlateau needs a metric to watch: add --eval.best, like --eval.best val/loss.")
        if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
            self._refuse_what_cannot_be_stepped(scheduler)
        return scheduler

    def _refuse_what_cannot_be_stepped(self, scheduler: Any) -> None:
        name = type(scheduler).__name__
        if isinstance(getattr(scheduler, "lr_scheduler", None), ReduceLROnPlateau):
            raise UserError(f"{name} does not save its count of bad epochs. Give torch's ReduceLROnPlateau instead.")
        if getattr(scheduler, "t_in_epochs", False):
            self._run.loader.steps_in(1, f"{name} with t_in_epochs")
        arguments = inspect.signature(scheduler.step).parameters.values()
        needed = [
            each.name for each in arguments if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        if needed and not hasattr(scheduler, "step_update"):
            raise UserError(f"{name}.step needs {needed[0]}, and the loop gives it nothing. Write it as a LambdaLR.")

    def _pairs(self) -> list[tuple[Any, Any]]:
        return list(zip(self._members, self._schedulers, strict=True))

    def _values(self) -> list[list[dict[str, Any]]]:
        return [
            [
                {key: copy.deepcopy(group[key]) for key in SET_BY_SCHEDULERS if key in group}
                for group in member.param_groups
            ]
            for member in self._members
        ]

    def apply(self, progress: Progress) -> None:
        """Set each rate for this step. A change that the loop makes after this call holds for this step alone."""
        if self._members is not self._optimizer.members:
            self._follow_optimizer()
        self._optimizer.options.undo_edits()
        if self._stepped:
            with warnings.catch_warnings():
                # The step is the clock, whether or not the optimizer has applied it.
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
                for done in range(self._steps + 1, progress.step + 1):
                    for scheduler in self._stepped:
                        self._step(scheduler, done)
        self._steps = progress.step
        self._optimizer.options.apply(progress)

    def _step(self, scheduler: Any, done: int) -> None:
        """timm's are told the time: the number of updates after each, and that of the epochs after each of those."""
        if not hasattr(scheduler, "step_update"):
            scheduler.step()
            return
        scheduler.step_update(done)
        if (epoch := self._run.loader.epoch_at(done)) != self._run.loader.epoch_at(done - 1):
            scheduler.step(epoch)

    def step_on_plateau(self, metrics: Mapping[str, float]) -> None:
        """Show the metric of --eval.best to the task's plateau schedulers."""
        if metrics and (best := self._run.config.eval.best):
            self._optimizer.options.undo_edits()
            for scheduler in self._schedulers:
                if isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step(metrics[key_of_best(best, metrics)])

    def _follow_optimizer(self) -> None:
        """The model has changed, and the optimizers were built anew."""
        states, rates, forms = self.state_dict()["schedulers"], self._rates, self._forms
        self._members = self._optimizer.members
        values = self._values()
        has_same_groups = [len(m.param_groups) for m in self._members] == list(map(len, rates))
        self._steps = self._steps if has_same_groups else 0  # a saved state does not fit: `apply` steps from the start
        self._optimizer.options.set_as_built(SET_BY_SCHEDULERS)  # the task may read the first rate from the optimizer
        self._build()
        for number, (member, scheduler) in enumerate(self._pairs()):
            state = states[number] if number < len(states) else None
            if scheduler is not None and state is not None and has_same_groups:
                scheduler.load_state_dict(state)
            elif isinstance(scheduler, ReduceLROnPlateau) and state is not None:
                _continue_plateau(scheduler, state)
            elif scheduler is not None:
                continue
            _set_values(member, values[number])
        if has_same_groups:
            self._rates, self._forms = rates, forms

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the task's schedulers, and what they were built for."""
        states = [None if scheduler is None else scheduler.state_dict() for scheduler in self._schedulers]
        return {"steps": self._steps, "built_for": self._built_for(), "schedulers": states}

    def _built_for(self) -> list[Any]:
        classes = [type(scheduler).__name__ for scheduler in self._schedulers]
        return [self._run.total_steps, self._rates, classes, self._forms]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """For a longer run or other arguments the saved state would be stale, so `apply` steps from the start."""
        is_same = state["built_for"] == self._built_for()
        has_same_classes = state["built_for"][2] == self._built_for()[2]
        self._steps = state["steps"] if is_same else 0
        for number, (member, scheduler) in enumerate(self._pairs()):
            if scheduler is None:
                continue
            if is_same:
                scheduler.load_state_dict(state["schedulers"][number])
            elif has_same_classes and isinstance(scheduler, ReduceLROnPlateau):
                _continue_plateau(scheduler, state["schedulers"][number])
            else:
                _set_values(member, self._first_values[number])
        self._optimizer.options.accept_current()


def _continue_plateau(scheduler: ReduceLROnPlateau, state: Mapping[str, Any]) -> None:
    """Take what it has seen, and keep its arguments."""
    for name in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch"):
        setattr(scheduler, name, state[name])


def _set_values(optimizer: Any, values: list[dict[str, Any]]) -> None:
    for group, own in zip(optimizer.param_groups, values, strict=True):
        group.update(own)
