"""Any number of optimizers behind the face of one, since Accelerate would unscale fp16 gradients once for each."""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from accel_train.base.accelerate_private import given_to
from accel_train.base.errors import UserError
from accel_train.base.hazards import Hazard, refuse
from accel_train.base.name_globs import named_parameters, select_parameters
from accel_train.base.refused_pairs import RefusedPair
from accel_train.base.torch_private import ChecksItsOwnGradients
from accel_train.config.layers import tasks_defaults
from accel_train.context import Run
from accel_train.optim import closures, param_groups, saved_state
from accel_train.optim.closures import Closure
from accel_train.optim.direct_adam import step_directly
from accel_train.optim.group_options import GroupOptions
from accel_train.optim.rows import RowMove, moved_state
from accel_train.optim.saved_state import JointState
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


def prepared_optimizer(run: Run) -> "CombinedOptimizer | None":
    for prepared in given_to(run.accelerator, "optimizers"):
        if isinstance(prepared.optimizer, CombinedOptimizer):
            return prepared.optimizer
    return None


def may_repeat_passes(run: Run) -> bool:
    """Whether the optimizer may call its closure. One of the task's own may only show that in its first step."""
    optimizer = prepared_optimizer(run)
    return optimizer is not None and optimizer.may_need_closure


@contextmanager
def unfrozen(run: Run, model: nn.Module) -> Iterator[None]:
    """Within it, the parameters that the task has frozen for now require gradients, like one player of a GAN."""
    parameters = named_parameters(model)
    frozen = [parameters[name] for name in run.built.ever_trainable if not parameters[name].requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


class CombinedOptimizer(ChecksItsOwnGradients, SavedApart, torch.optim.Optimizer):
    """One optimizer whose groups, state and steps are those of its `members`."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._is_tasks_own = defines(run.task, "build_optimizer")
        self._has_stepped = False
        self._build()
        if self._is_tasks_own:
            self._refuse_scheduler_of_build_optimizer()

    def _refuse_scheduler_of_build_optimizer(self) -> None:
        task = self._run.task
        held = [item for value in vars(task).values() for item in (value if type(value) in (list, tuple) else [value])]
        driven = [vars(item).get("optimizer") for item in held if "last_epoch" in getattr(item, "__dict__", ())]
        has_scheduler = any(
            member in driven or ("initial_lr" in member.param_groups[0] and "step" in vars(member))
            for member in self.members
        )
        may_step_it = defines(task, "before_step") or defines(task, "after_step")
        if has_scheduler and not (may_step_it and defines(task, "state_dict")):
            hazard = Hazard(
                "schedule",
                "build_optimizer makes a learning-rate scheduler, which the loop can neither step nor save.",
                "Return it from build_scheduler(optimizer, total_steps) instead.",
            )
            refuse(self._run.rules, hazard)

    def _build(self) -> None:
        run, config = self._run, self._run.config.optim
        if self._is_tasks_own:
            self.members = self._tasks_own()
            self.group_names = [str(group.get("name", f"group{i}")) for i, group in enumerate(self.param_groups)]
            aliases: list[list[str]] = [[] for _ in self.group_names]
        else:
            chosen = param_groups.sort_into_groups(self._model, config, run.built.frozen, run.rules)
            self.members = [param_groups.optimizer_for(group) for group in chosen]
            self.group_names = [group.name for group in chosen]
            aliases = [group.aliases for group in chosen]
        if len(set(self.parameters)) < len(self.parameters):
            raise UserError("build_optimizer gave one parameter to two optimizers. Give each parameter to one.")
        self._list_parameters()
        if not self._names.keys() >= set(self.parameters):
            raise UserError("build_optimizer has parameters that are not the model's, and so would not be saved.")
        self._with_closure = [member for member in self.members if closures.requires_closure(member)]
        for member in self._with_closure:
            closures.refuse_closure_where_it_cannot_work(run, member)
        self._with_modes: list[Any] = [
            m for m in self.members if callable(getattr(m, "train", None)) and hasattr(m, "eval")
        ]
        self.may_need_closure = bool(self._with_closure) or self._is_tasks_own
        self.train()
        self.options = GroupOptions(run, self.members, self.group_names, aliases)
        self.clipped_modules = {
            pattern: select_parameters("--optim.clip-modules", pattern, self._model) for pattern in config.clip_modules
        }

    def _list_parameters(self) -> None:
        self._names = {parameter: name for name, parameter in named_parameters(self._model).items()}
        # Accelerate asks for its signature in each step, which a bound method would work out anew.
        zero_grad: Any = partial(_zero_grad, list(self._names))
        zero_grad.__signature__ = inspect.signature(zero_grad)
        vars(self)["zero_grad"] = zero_grad

    def _tasks_own(self) -> list[torch.optim.Optimizer]:
        run = self._run
        defaults = tasks_defaults(run.task, run.config).optim
        for name in ("name", "lr", "weight_decay", "options", "groups"):
            if getattr(run.config.optim, name) != getattr(defaults, name):
                flag = name.replace("_", "-")
                raise UserError(
                    f"--optim.{flag} would do nothing: this task has its own build_optimizer. Leave it out."
                )
        with unfrozen(run, self._model):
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
        return [parameter for member in self.members for group in member.param_groups for parameter in group["params"]]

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
        """Take up replaced and unfrozen parameters. A replaced one starts afresh, unless `moves` has its rows."""
        parameters, held = named_parameters(self._model), set(self.parameters)
        if {parameters[name] for name in self._run.built.ever_trainable} <= held <= set(parameters.values()):
            self._list_parameters()
            return
        packed = saved_state.pack(self.members, self._names, self.options.changes())
        for group in packed["param_groups"]:
            for number, name in zip(group["params"], group["param_names"], strict=True):
                if parameters.get(name) not in held and (state := packed["state"].pop(number, None)) and name in moves:
                    packed["state"][number] = moved_state(state, moves[name], name, parameters[name], group)
        if moves and any(isinstance(member, torch.optim.LBFGS) for member in self.members):
            raise RefusedPair("rows under LBFGS")
        self._build()
        self.restore(packed)

    def step(self, closure: Callable[[], Any] | Closure | None = None) -> Any:
        """Step each member. A `Closure` reaches only those that need one, and any other callable all."""
        self.options.note_use()
        if self._run.accelerator.scaler is not None and not self._are_gradients_usable(closure):
            return None
        if self._is_tasks_own:
            self._run.seed("optimizer", self._run.state.step)  # one that adds noise must add the same on every process
        loss = None
        # Those with a closure come last, since it replaces the gradients.
        for member in sorted(self.members, key=self._with_closure.__contains__):
            loss = self._step_member(member, closure)
        if self._is_tasks_own and not self._has_stepped:
            require_plain_state(self.state_dict(), "The optimizer's state_dict()")  # now, not at the first checkpoint
        self._has_stepped, self.may_need_closure = True, bool(self._with_closure)
        return loss

    def _are_gradients_usable(self, closure: object) -> bool:
        """Under fp16. A `Closure` knows whether they are finite, which spares the scaler's wait for the device."""
        scale, found_inf = vars(self).get("grad_scale"), vars(self).get("found_inf")
        if scale is not None:  # the loop has not called clip_gradients
            for gradient in (parameter.grad for parameter in self.parameters if parameter.grad is not None):
                gradient.div_(scale)
        return (isinstance(closure, Closure) and closure.is_finite) or not found_inf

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
            raise UserError(f"{type(member).__name__} needs a closure, and the loop's optimizer.step() gives none.")
        closures.refuse_closure_where_it_cannot_work(self._run, member)
        if isinstance(closure, Closure):
            starts_here = isinstance(member, torch.optim.LBFGS) and len(self.members) == 1
            closure = closure.for_optimizer(self.zero_grad, starts_here)
        return member.step(closure)  # type: ignore[arg-type]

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


def _zero_grad(parameters: list[nn.Parameter], set_to_none: bool = True) -> None:
    for parameter in parameters:
        if set_to_none:  # the default, since a parameter without a gradient must not move
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.detach_().zero_()


class _FixedGroups(list[dict[str, Any]]):
    """The groups may change, but not the list of them, which is made anew on each look."""

    def _refuse(self, *_: Any) -> Any:
        raise UserError(
            "A new parameter group would be left out of schedules and checkpoints. Make those parameters part of the "
            "model, or prepare a second optimizer for them."
        )

    append = extend = insert = pop = remove = clear = __setitem__ = __delitem__ = __iadd__ = _refuse
