"""Which optimizer, with which options, each parameter gets."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from accel_train.base.errors import UserError, no_match
from accel_train.base.name_globs import named_parameters, select_parameters
from accel_train.config.schema import OptimConfig
from accel_train.optim.muon import Muon
from accel_train.runtime.shards import is_sharded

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
    parameters: list[nn.Parameter] = field(default_factory=list)


def arguments_of(optimizer: str) -> dict[str, Any]:
    if optimizer not in OPTIMIZERS:
        raise no_match("The optimizer", optimizer, OPTIMIZERS)
    arguments = inspect.signature(OPTIMIZERS[optimizer]).parameters
    return {name: argument.default for name, argument in arguments.items() if name != "params"}


def sort_into_groups(model: nn.Module, config: OptimConfig, frozen: set[str]) -> list[Group]:
    pattern_of = {p: pattern for pattern in config.groups for p in select_parameters("--optim.groups", pattern, model)}
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    groups: dict[tuple[str, str], Group] = {}
    for name, parameter in named_parameters(model).items():
        if name in frozen or not (parameter.is_floating_point() or parameter.is_complex()):
            continue
        pattern = pattern_of.get(parameter, "default")
        own = config.groups.get(pattern, {}) if parameter in pattern_of else {}
        own = {key.replace("-", "_"): value for key, value in own.items()}
        asked = optimizer = str(own.pop("optimizer", config.name)).lower()
        if asked == "muon" and (parameter.ndim != 2 or parameter in embeddings):
            optimizer = "adamw"
        if (pattern, optimizer) not in groups:
            label = pattern if optimizer == asked else f"{pattern}.adamw"
            groups[pattern, optimizer] = Group(label, optimizer, _options(config, pattern, own, optimizer, asked))
        groups[pattern, optimizer].parameters.append(parameter)
    return list(groups.values())


def _options(config: OptimConfig, pattern: str, own: dict[str, Any], optimizer: str, asked: str) -> dict[str, Any]:
    arguments = arguments_of(optimizer)
    shared = {key.replace("-", "_"): value for key, value in config.options.items()}
    for flag, given, name in (
        ("--optim.options", shared, config.name.lower()),
        (f"--optim.groups {pattern}", own, asked),
    ):
        known = [*arguments_of(name), *(arguments_of("adamw") if name == "muon" else ())]
        known += ["lr_scale", "optimizer"] if given is own else []
        for option in given:
            if option not in known:
                raise no_match(f"{flag}: the {name} option", option, known)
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
