"""Any number of optimizers behind the face of one, since Accelerate would unscale fp16 gradients once for each."""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import nn

from accel_train.base.errors import UserError
from accel_train.base.hazards import warn_of
from accel_train.base.name_globs import named_parameters, select_parameters
from accel_train.base.torch_private import ChecksItsOwnGradients
from accel_train.config.layers import tasks_defaults
from accel_train.context import Run
from accel_train.optim import closures, param_groups, saved_state
from accel_train.optim.closures import Closure
from accel_train.optim.coarse_weights import CoarseWeights
from accel_train.optim.direct_adam import step_directly
from accel_train.optim.group_options import GroupOptions
from accel_train.optim.joint_state import JointState
from accel_train.optim.rows import RowMove, moved_state
from accel_train.runtime.prepared import SavedApart
from accel_train.storage.plain_pickles import require_plain_state
from accel_train.task import defines


def build_optimizer(run: Run, model: nn.Module) -> "CombinedOptimizer":
    """Return one optimizer over all those of the task's `build_optimizer`, or of the --optim.* flags."""
    return CombinedOptimizer(run, model)


def unwrapped(optimizer: Any) -> "CombinedOptimizer":
    """The optimizer of `build_optimizer`, from itself or from what `accelerator.prepare` made of it."""
    inner = optimizer if isinstance(optimizer, CombinedOptimizer) else getattr(optimizer, "optimizer", None)
    if not isinstance(inner, CombinedOptimizer):
        raise UserError(
            f"The loop's parts need the optimizer of build_optimizer(run, model), not a {type(optimizer).__name__}. "
            "Return yours from the task's build_optimizer, or prepare it as a second optimizer."
        )
    return inner


@contextmanager
def thawed(run: Run, model: nn.Module) -> Iterator[None]:
    """Within it, the parameters that the task has frozen for now require gradients, like a GAN's resting player."""
    parameters = named_parameters(model)
    resting = [parameters[name] for name in run.built.ever_trainable if not parameters[name].requires_grad]
    for parameter in resting:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in resting:
            parameter.requires_grad_(False)


class CombinedOptimizer(ChecksItsOwnGradients, SavedApart, torch.optim.Optimizer):
    """One optimizer whose groups, state and steps are those of its `members`."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._is_tasks_own = defines(run.task, "build_optimizer")
        self._has_stepped = False
        self._coarse_weights = CoarseWeights(run)
        self._build()
        if any("initial_lr" in member.param_groups[0] and "step" in vars(member) for member in self.members):
            warn_of(
                "schedule",
                "build_optimizer makes a learning-rate scheduler, which the loop can neither step nor save.",
                "Return it from build_scheduler(optimizer, total_steps) instead.",
            )

    def _build(self) -> None:
        run, config = self._run, self._run.config.optim
        if self._is_tasks_own:
            self.members = self._tasks_own()
            self.group_names = [str(group.get("name", f"group{i}")) for i, group in enumerate(self.param_groups)]
        else:
            chosen = param_groups.sort_into_groups(self._model, config, run.built.frozen)
            self.members = [param_groups.optimizer_for(group) for group in chosen]
            self.group_names = [group.name for group in chosen]
        if len(set(self.parameters)) < len(self.parameters):
            raise UserError("build_optimizer gave one parameter to two optimizers. Give each parameter to one.")
        self._names = {parameter: name for name, parameter in named_parameters(self._model).items()}
        if not self._names.keys() >= set(self.parameters):
            raise UserError("build_optimizer has parameters that are not the model's, and so would not be saved.")
        self._with_closure = [member for member in self.members if closures.requires_closure(member)]
        for member in self._with_closure:
            closures.refuse_closure_where_it_cannot_work(run, member)
        self._with_modes: list[Any] = [
            m for m in self.members if callable(getattr(m, "train", None)) and hasattr(m, "eval")
        ]
        self.train()
        self.options = GroupOptions(run, self, self.group_names)
        self.clipped_modules = {
            pattern: select_parameters("--optim.clip-modules", pattern, self._model) for pattern in config.clip_modules
        }

    def _tasks_own(self) -> list[torch.optim.Optimizer]:
        run = self._run
        defaults = tasks_defaults(run.task, run.config).optim
        for name in ("name", "lr", "weight_decay", "options", "groups"):
            if getattr(run.config.optim, name) != getattr(defaults, name):
                flag = name.replace("_", "-")
                raise UserError(
                    f"--optim.{flag} would do nothing: this task has its own build_optimizer. Leave it out."
                )
        with thawed(run, self._model):
            built = run.task.build_optimizer(self._model)
        members = list(built) if isinstance(built, list | tuple | Iterator) else [built]
        for member in members:
            if not hasattr(member, "param_groups"):
                raise UserError(
                    f"build_optimizer gave a {type(member).__name__}, and must give an optimizer or a list of them. "
                    "A scheduler goes in build_scheduler(optimizer, total_steps)."
                )
        return members  # type: ignore[return-value]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups of all members."""
        return _FixedGroups(group for member in self.members for group in member.param_groups)

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The parameters of all members."""
        return [parameter for member in self.members for parameter in saved_state.parameters_of(member)]

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """Those that every member has, since schedulers look up in them what they may set."""
        first, *others = (getattr(member, "defaults", {}) for member in self.members)
        return {name: value for name, value in first.items() if all(name in other for other in others)}

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        """The members' own state, by parameter."""
        return JointState(self.members)

    @state.setter
    def state(self, state: MutableMapping[Any, Any]) -> None:
        entries = dict(state)
        self.state.clear()
        self.state.update(entries)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused, with the reason."""
        self.param_groups.append(param_group)

    def are_gradients_checked(self) -> bool:
        """Whether this step's gradients are known to be finite."""
        return self._run.trace.finite_step == self._run.state.step

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.members))

    @property
    def has_modes(self) -> bool:
        """Whether `eval` puts other weights in place, as a schedule-free optimizer's does."""
        return bool(self._with_modes)

    def train(self) -> None:
        """Put the members that have modes into training mode."""
        for member in self._with_modes:
            member.train()

    def eval(self) -> None:
        """Put the members that have modes into evaluation mode."""
        for member in self._with_modes:
            member.eval()

    def follow_model(self, moves: Mapping[str, RowMove] = MappingProxyType({})) -> None:
        """Take up replaced and thawed parameters. A replaced one starts afresh, unless `moves` has its rows."""
        parameters, held = named_parameters(self._model), set(self.parameters)
        if {parameters[name] for name in self._run.built.ever_trainable} <= held <= set(parameters.values()):
            self._names = {parameter: name for name, parameter in parameters.items()}
            return
        packed = saved_state.pack(self.members, self._names, self.options.changes())
        for group in packed["param_groups"]:
            for number, name in zip(group["params"], group["param_names"], strict=True):
                if parameters.get(name) not in held and (state := packed["state"].pop(number, None)) and name in moves:
                    packed["state"][number] = moved_state(state, moves[name], name, parameters[name], group)
        if moves and any(isinstance(member, torch.optim.LBFGS) for member in self.members):
            raise UserError("with_rows does not work with LBFGS, whose history has no rows. Use another optimizer.")
        self._build()
        self.restore(packed)

    def step(self, closure: Callable[[], Any] | Closure | None = None) -> Any:
        """Step each member. A `Closure` reaches only those that need one, and any other callable all."""
        self.options.note_use()
        if self._is_tasks_own:
            self._run.seed("optimizer", self._run.state.step)  # one that adds noise must add the same on every process
        loss = None
        with self._coarse_weights.watching(self.members):
            # Those with a closure come last, since it replaces the gradients.
            for member in sorted(self.members, key=self._with_closure.__contains__):
                loss = self._step_member(member, closure)
        if self._is_tasks_own and not self._has_stepped:
            require_plain_state(self.state_dict(), "The optimizer's state_dict()")  # now, not at the first checkpoint
        self._has_stepped = True
        return loss

    def _step_member(self, member: torch.optim.Optimizer, closure: Callable[[], Any] | Closure | None) -> Any:
        if isinstance(member, torch.optim.SparseAdam):
            for parameter in (p for p in saved_state.parameters_of(member) if p.grad is not None):
                parameter.grad = parameter.grad if parameter.grad.is_sparse else parameter.grad.to_sparse(1)
        if member not in self._with_closure and not callable(closure):
            try:
                return None if step_directly(member) else member.step()
            except (AssertionError, RuntimeError, TypeError, ValueError) as error:
                if self._has_stepped or closure is None or not closures.asks_for_closure(member, error):
                    raise
            self._with_closure.append(member)
        if closure is None:
            raise UserError(
                f"{type(member).__name__} needs a closure, and this loop calls optimizer.step() without one. "
                "Give it one, as the package's loop does."
            )
        closures.refuse_closure_where_it_cannot_work(self._run, member)
        if isinstance(closure, Closure):
            starts_here = isinstance(member, torch.optim.LBFGS) and len(self.members) == 1
            closure = closure.for_optimizer(self.zero_grad, starts_here)
        return member.step(cast(Any, closure))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of all the model's parameters."""
        for parameter in self._names:
            if set_to_none:  # the default, since a parameter without a gradient must not move
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach_().zero_()

    zero_grad.__signature__ = inspect.signature(zero_grad)  # type: ignore[attr-defined]  # Accelerate asks in each step

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch's layout, with the parameters' names."""
        names = {parameter: name for name, parameter in named_parameters(self._model).items()}
        return saved_state.pack(self.members, names, self.options.changes())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the state and the groups' options, as torch's optimizers do."""
        if len(state_dict["param_groups"]) != len(self.param_groups):
            raise ValueError("loaded state dict has a different number of parameter groups")
        self.state.clear()
        saved_state.unpack(self.members, self._names, state_dict)
        for group, stored in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({key: value for key, value in stored.items() if key not in saved_state.NOT_OPTIONS})

    def restore(self, packed: dict[str, Any]) -> None:
        """Take what fits of a checkpoint's state, and of the options only those that training has changed."""
        saved_state.unpack(self.members, self._names, packed)
        if "changes" not in packed:
            if len(packed["param_groups"]) == len(self.param_groups):
                saved_state.restore_groups_of_format_1(self.members, packed["param_groups"])
            self.options.accept_current()
            return
        pairs = zip(packed["param_groups"], packed["changes"], strict=True)
        by_name = {name: changes for group, changes in pairs for name in group["param_names"]}
        names = [[self._names[parameter] for parameter in group["params"]] for group in self.param_groups]
        self.options.restore([next((by_name[name] for name in own if name in by_name), {}) for own in names])


class _FixedGroups(list[dict[str, Any]]):
    """The groups may change, but not the list of them, which is made anew on each look."""

    def _refuse(self, *_: Any) -> Any:
        raise UserError(
            "A new parameter group would be left out of schedules and checkpoints. Make those parameters part of the "
            "model, or prepare a second optimizer for them."
        )

    append = extend = insert = pop = remove = clear = __setitem__ = __delitem__ = __iadd__ = _refuse
