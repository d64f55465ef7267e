"""Any number of optimizers behind the face of one, since Accelerate would unscale fp16 gradients once for each."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.errors import UserError, no_match
from accel_train.base.name_globs import named_parameters, select_parameters
from accel_train.config.layers import overlay
from accel_train.config.schema import Config
from accel_train.context import Run
from accel_train.optim import param_groups
from accel_train.optim.direct_adam import DirectAdam
from accel_train.optim.schedules import factor
from accel_train.runtime.fsdp import gathered, placed_like
from accel_train.task import Progress, defines


class Optimizers(torch.optim.Optimizer):
    """State goes by parameter name, so that it survives other groups, other process counts and replaced parameters."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._is_tasks_own = defines(run.task, "build_optimizer")
        self.defaults = {}
        self.scheduled: dict[str, float] = {}
        """The current values of the scheduled options, under their names in the log."""
        self._build()

    def _build(self) -> None:
        config = self._run.config.optim
        if self._is_tasks_own:
            self.members = self._tasks_own()
            self.group_names = [str(group.get("name", f"group{i}")) for i, group in enumerate(self.param_groups)]
        else:
            chosen = param_groups.sort_into_groups(self._model, config, self._run.frozen)
            self.members = [param_groups.build_optimizer(group) for group in chosen]
            self.group_names = [group.name for group in chosen]
        self._choose_steppers()
        self.parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if len(set(self.parameters)) < len(self.parameters):
            raise UserError("build_optimizer gave one parameter to two optimizers. Give each parameter to one.")
        self.names = {parameter: name for name, parameter in named_parameters(self._model).items()}
        if not self.names.keys() >= set(self.parameters):
            raise UserError("build_optimizer has parameters that are not the model's, and so would not be saved.")
        self._schedules = {name.replace("-", "_"): schedule for name, schedule in config.schedules.items()}
        self._schedules.setdefault("lr", config.lr_schedule)
        self._peaks = [_schedulable(group) for group in self.param_groups]
        for option in self._schedules:
            if not any(option in peaks for peaks in self._peaks):
                raise no_match("--optim.schedules: the option", option, (key for peak in self._peaks for key in peak))
        self._clipped = {
            pattern: select_parameters("--optim.clip-modules", pattern, self._model) for pattern in config.clip_modules
        }

    def _choose_steppers(self) -> None:
        """After the members' state was replaced. A task's own optimizer may have hooks, so it steps itself."""
        self._steppers: list[Any] = [
            DirectAdam(member) if not self._is_tasks_own and DirectAdam.suits(member) else member
            for member in self.members
        ]

    def _tasks_own(self) -> list[torch.optim.Optimizer]:
        config, defaults = self._run.config.optim, overlay(Config(), self._run.task.default_settings()).optim
        for name in ("name", "lr", "weight_decay", "options", "groups"):
            if getattr(config, name) != getattr(defaults, name):
                flag = name.replace("_", "-")
                raise UserError(
                    f"--optim.{flag} would do nothing: this task has its own build_optimizer. Leave it out."
                )
        built = self._run.task.build_optimizer(self._model)
        return [built] if isinstance(built, torch.optim.Optimizer) else list(built)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return {parameter: state for member in self.members for parameter, state in member.state.items()}

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Spares fp16's scaler a second wait for the device, to ask what the guard has found out already."""
        return self._run.has_finite_gradients

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.members))

    def follow_model(self) -> None:
        """After `before_step`: a replaced parameter starts afresh, and the others keep their state."""
        state, old_groups, peaks = self.state, self.param_groups, self._peaks
        self._build()
        for member in self.members:
            member.state.update({p: state[p] for group in member.param_groups for p in group["params"] if p in state})
        if len(peaks) == len(self._peaks):
            self._restore_own_groups(old_groups)

    def set_schedules(self, progress: Progress) -> None:
        self.scheduled = {}
        for option, schedule in self._schedules.items():
            scale = factor(schedule, progress)
            for number, (group, peaks) in enumerate(zip(self.param_groups, self._peaks, strict=True)):
                if option not in peaks:
                    continue
                value = peaks[option] * scale
                if option in ("beta1", "beta2"):
                    group["betas"] = (value, group["betas"][1]) if option == "beta1" else (group["betas"][0], value)
                else:
                    group[option] = value
                is_default = self.group_names[number] == "default" or len(self.group_names) == 1
                self.scheduled[option if is_default else f"{option}/{self.group_names[number]}"] = value

    def gradient_norm(self) -> Tensor:
        """In a third of the time that clipping at infinity takes."""
        accelerator = self._run.accelerator
        if self._run.sharded_root:
            return accelerator.clip_grad_norm_(self.parameters, math.inf)
        accelerator.unscale_gradients()
        gradients = [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) if gradients else torch.zeros(())

    def clip_modules(self) -> dict[str, Tensor]:
        """After the gradients were unscaled. Gives each norm as it was before this clipping."""
        limits = self._run.config.optim.clip_modules
        return {name: gathered(nn.utils.clip_grad_norm_(ps, limits[name])) for name, ps in self._clipped.items()}

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for member in self._steppers:
            if isinstance(member, torch.optim.SparseAdam):
                for parameter in (p for group in member.param_groups for p in group["params"] if p.grad is not None):
                    parameter.grad = parameter.grad.to_sparse(1)
            member.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.names:  # None, not 0: a parameter without a gradient must not move
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """In torch's own layout, with the names of the parameters and the class of each group."""
        numbers = {parameter: number for number, parameter in enumerate(self.parameters)}
        param_groups = [
            group
            | {"params": [numbers[p] for p in group["params"]], "param_names": [self.names[p] for p in group["params"]]}
            | {"optimizer": type(member).__name__}
            for member in self.members
            for group in member.param_groups
        ]
        return {"state": {numbers[p]: state for p, state in self.state.items()}, "param_groups": param_groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stored = {
            (group["optimizer"], name): state_dict["state"][number]
            for group in state_dict["param_groups"]
            for number, name in zip(group["params"], group["param_names"], strict=True)
            if number in state_dict["state"]
        }
        for member in self.members:
            own = member.state_dict()  # its options stay: they follow from the config
            for number, parameter in enumerate(p for group in member.param_groups for p in group["params"]):
                if state := stored.get((type(member).__name__, self.names[parameter])):
                    own["state"][number] = {key: placed_like(value, parameter) for key, value in state.items()}
            member.load_state_dict(own)
        self._choose_steppers()
        if len(state_dict["param_groups"]) == len(self.param_groups):
            self._restore_own_groups(state_dict["param_groups"])

    def _restore_own_groups(self, earlier: list[dict[str, Any]]) -> None:
        """Optimizers from outside torch may keep running values in their groups."""
        members = [member for member in self.members for _ in member.param_groups]
        for member, group, values in zip(members, self.param_groups, earlier, strict=True):
            if type(member) not in param_groups.OPTIMIZERS.values():
                group.update({k: v for k, v in values.items() if k not in ("params", "param_names", "optimizer")})


def _schedulable(group: dict[str, Any]) -> dict[str, float]:
    numbers = {key: value for key, value in group.items() if type(value) in (int, float)}
    return numbers | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
