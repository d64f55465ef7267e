"""Globs over the names of modules, parameters and buffers."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from accel_train.base.errors import no_match


def plain_name(name: str) -> str:
    """Without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def matches(name: str, pattern: str) -> bool:
    """A pattern matches a name, or a module above it: `encoder` is the same as `encoder.*`."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def select(flag: str, patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    names, chosen = list(names), []
    for pattern in patterns:
        found = [name for name in names if matches(name, pattern)]
        if not found:
            modules = [name.rsplit(".", depth)[0] for name in names for depth in range(name.count("."), 0, -1)]
            raise no_match(flag, pattern, modules + names)
        chosen += found
    return list(dict.fromkeys(chosen))


def named_parameters(model: nn.Module, *, with_aliases: bool = False) -> dict[str, nn.Parameter]:
    return {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=not with_aliases)}


def select_parameters(flag: str, pattern: str, model: nn.Module) -> list[nn.Parameter]:
    """A tied parameter answers to each of its names."""
    parameters = named_parameters(model, with_aliases=True)
    return list(dict.fromkeys(parameters[name] for name in select(flag, [pattern], parameters)))
