"""Optimizers that wrap others, like SAM and Lookahead. Their own `state_dict` often leaves out what is inside."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def wrapped_in(optimizer: Any, path: str = "", outer: tuple[Any, ...] = ()) -> dict[str, torch.optim.Optimizer]:
    """Every optimizer inside it, by the path of its attribute."""
    found: dict[str, torch.optim.Optimizer] = {}
    outer = (*outer, optimizer)
    for name, value in vars(optimizer).items():
        items = enumerate(value) if type(value) in (list, tuple) else value.items() if type(value) is dict else None
        for place, item in [(name, value)] if items is None else ((f"{name}.{key}", item) for key, item in items):
            if isinstance(item, torch.optim.Optimizer) and item not in outer:
                found |= {path + place: item} | wrapped_in(item, f"{path}{place}.", outer)
    return found


def with_own_state(optimizer: Any) -> dict[str, torch.optim.Optimizer]:
    """Those inside it whose state is not simply the wrapper's."""
    known, found = [getattr(optimizer, "state", None)], {}
    for path, inner in wrapped_in(optimizer).items():
        if "state" in vars(inner) and not any(inner.state is state for state in known):
            known.append(inner.state)
            found[path] = inner
    return found


@contextmanager
def inner_state_hidden(optimizer: Any) -> Iterator[None]:
    """It is saved by parameter name instead, so that it follows shards and rows like any other."""
    states = [(inner, inner.state) for inner in with_own_state(optimizer).values()]
    saved = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}  # not master copies
    for inner, state in states:
        inner.state = defaultdict(dict, {key: own for key, own in state.items() if id(key) not in saved})
    try:
        yield
    finally:
        for inner, state in states:
            inner.state = state


@contextmanager
def links_kept(optimizer: Any) -> Iterator[None]:
    """`load_state_dict` makes new groups and a new state, which a wrapper then no longer shares with what it wraps."""
    family = [vars(each) for each in (optimizer, *wrapped_in(optimizer).values())]
    before = [dict(own) for own in family]
    yield
    if len(family) == 1:
        return
    loaded = {
        id(was["state"]): own["state"]
        for own, was in zip(family, before, strict=True)
        if "state" in was and own["state"] is not was["state"]
    }
    uses = Counter(id(group) for was in before for group in was.get("param_groups", ()))
    for own, was in zip(family, before, strict=True):
        if any(uses[id(group)] > 1 for group in was.get("param_groups", ())):
            own["param_groups"] = was["param_groups"]
        if "state" in was:
            own["state"] = loaded.get(id(was["state"]), own["state"])
