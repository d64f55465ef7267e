"""Which optimizer, with which options, each parameter gets."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel_train.base.errors import UserError, no_match
from accel_train.base.hazards import FIRST_RULES
from accel_train.base.name_globs import named_parameters, select_parameters
from accel_train.base.torch_private import cpu_has_bf16
from accel_train.config.schema import OptimConfig
from accel_train.runtime.shards import is_sharded


class Muon(torch.optim.Muon):
    """Orthogonalises in float32 on a CPU without bf16, which would take over ten times as long to emulate it."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with nullcontext() if cpu_has_bf16() else _Float32OnCpu():
            return super().step(closure)


class _Float32OnCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.bfloat16 and args[0].is_cpu:
            return args[0].to(torch.float32, copy=True)  # a copy, since Muon goes on to divide it in place
        return function(*args, **(kwargs or {}))


OPTIMIZERS: dict[str, Any] = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and value is not torch.optim.Optimizer
} | {"muon": Muon}


@dataclass
class Group:
    name: str
    optimizer: str
    options: dict[str, Any]
    aliases: list[str]
    """The names that it would have under each of its globs alone, the last one first. Their schedules apply to it."""
    parameters: list[nn.Parameter] = field(default_factory=list)


def arguments_of(optimizer: str) -> dict[str, Any]:
    if optimizer not in OPTIMIZERS:
        raise no_match("The optimizer", optimizer, OPTIMIZERS)
    arguments = inspect.signature(OPTIMIZERS[optimizer]).parameters
    return {name: argument.default for name, argument in arguments.items() if name != "params"}


def sort_into_groups(model: nn.Module, config: OptimConfig, frozen: set[str], rules: int) -> list[Group]:
    given = {glob: _with_underscores(options) for glob, options in config.groups.items()}
    matching: dict[nn.Parameter, list[str]] = defaultdict(list)
    for glob in given:
        for parameter in select_parameters("--optim.groups", glob, model):
            matching[parameter].append(glob)
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    groups: dict[tuple[tuple[str, ...], str], Group] = {}
    for name, parameter in named_parameters(model).items():
        if name in frozen or not (parameter.is_floating_point() or parameter.is_complex()):
            continue
        # Under the first rules, the last match replaced all others.
        globs, own = _added_up(matching[parameter] if rules > FIRST_RULES else matching[parameter][-1:], given)
        asked = optimizer = str(own.pop("optimizer", config.name)).lower()
        if asked == "muon" and (parameter.ndim != 2 or parameter in embeddings):
            optimizer = "adamw"
        if (globs, optimizer) not in groups:
            label = "+".join(globs) or "default"
            _refuse_unknown_options(config, {glob: given[glob] for glob in globs}, asked)
            options = _options(config, label, own, optimizer)
            suffix = "" if optimizer == asked else ".adamw"
            groups[globs, optimizer] = Group(
                label + suffix, optimizer, options, [glob + suffix for glob in globs[::-1]]
            )
        groups[globs, optimizer].parameters.append(parameter)
    return list(groups.values())


def _with_underscores(options: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("-", "_"): value for name, value in options.items()}


def _added_up(globs: list[str], given: dict[str, dict[str, Any]]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The globs that still have a say, and each option from the last one that sets it."""
    setters: dict[str, str] = {}
    for glob in globs:
        if "lr" in given[glob]:  # a rate that is stated is not scaled by an earlier glob
            setters.pop("lr_scale", None)
        setters |= dict.fromkeys(given[glob], glob)
    # One without options is there to name a group for a schedule.
    effective = tuple(glob for glob in globs if glob in setters.values() or not given[glob])
    return effective, {option: given[glob][option] for option, glob in setters.items()}


def _refuse_unknown_options(config: OptimConfig, given: dict[str, dict[str, Any]], asked: str) -> None:
    def refuse_unknown(flag: str, options: Iterable[str], optimizers: Iterable[str]) -> None:
        names = list(dict.fromkeys(optimizers))
        known = [option for name in names for option in arguments_of(name)]
        known += arguments_of("adamw") if "muon" in names else []
        known += ["lr_scale", "optimizer"] if flag != "--optim.options" else []
        for option in options:
            if option not in known:
                raise no_match(f"{flag}: the {names[0]} option", option, known)

    refuse_unknown("--optim.options", _with_underscores(config.options), [config.name.lower()])
    so_far = config.name.lower()
    for glob, options in given.items():  # an option may be meant for an optimizer that a later glob replaces
        so_far = str(options.get("optimizer", so_far)).lower()
        refuse_unknown(f"--optim.groups {glob}", options, [so_far, asked])


def _options(config: OptimConfig, pattern: str, own: dict[str, Any], optimizer: str) -> dict[str, Any]:
    arguments, shared = arguments_of(optimizer), _with_underscores(config.options)
    options = {"lr": arguments["lr"] if config.lr is None else config.lr, "weight_decay": config.weight_decay}
    if optimizer == "muon":
        options["adjust_lr_fn"] = "match_rms_adamw"  # so that one rate suits both
    options |= shared | own
    for option in ("lr", "lr_scale", "weight_decay"):
        value = options.get(option, 1)
        if not isinstance(value, int | float) or not value >= 0:
            raise UserError(f"--optim.groups {pattern}: {option} must be a number, 0 or more, not {value!r}.")
    if options["weight_decay"] and "weight_decay" not in arguments:
        raise UserError(f"The optimizer {optimizer} has no weight decay. Set it to 0.")
    options["lr"] *= options.get("lr_scale", 1)
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in options.items() if key in arguments
    }


def optimizer_for(group: Group) -> torch.optim.Optimizer:
    options = dict(group.options)
    # Fused kernels read memory in order, and fused SGD takes no shards, nor starts momentum for late parameters.
    can_fuse = all(
        p.is_contiguous() and p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in group.parameters
    )
    is_plain_sgd = group.optimizer == "sgd" and not options.get("momentum")
    has_kernel = group.optimizer in ("adam", "adamw") or (is_plain_sgd and not any(map(is_sharded, group.parameters)))
    if can_fuse and has_kernel and not options.get("foreach"):
        options.setdefault("fused", True)
    try:
        return OPTIMIZERS[group.optimizer](group.parameters, **options)
    except (ValueError, TypeError) as error:
        raise UserError(f"The optimizer {group.optimizer} refuses the options {group.options}: {error}") from None
