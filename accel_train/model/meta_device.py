"""Give memory and first values to a model that was built on the meta device, without ever holding all of it."""

import copy
import inspect
import itertools
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel_train.base.errors import UserError, shortlist
from accel_train.base.fingerprints import sum_of_bits
from accel_train.base.hazards import Hazard, refuse
from accel_train.base.name_globs import plain_name
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.base.torch_private import attach_hooks_again, drop_weak_references, write_count
from accel_train.context import Run
from accel_train.runtime.guest import Guest
from accel_train.runtime.shards import is_sharded, local_part, own_rows, sharded_like
from accel_train.task import defines

GROUP_BYTES = 32 * 2**20
"""Modules are initialised in groups of about this size. Stored runs that leave tensors out depend on it."""
UNWRITTEN = 0xFF
"""As every byte of a float, a NaN."""


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and all buffers, a tied one under each of its names."""
    pairs = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {plain_name(name): tensor for name, tensor in pairs}


def meta_names(model: nn.Module) -> list[str]:
    return [name for name, tensor in named_tensors(model).items() if local_part(tensor).is_meta]


def fill_on_host(model: nn.Module, given: Collection[str], seed: int) -> None:
    """For a model that is not sharded. The tensors in `given` get memory only."""
    if meta_names(model):
        initialiser = Initialiser(model, given)
        allocate(model, torch.device("cpu"))
        with Guest():
            initialiser.fill(model, seed)


@torch.no_grad()
def allocate(model: nn.Module, device: torch.device, names: Collection[str] | None = None) -> None:
    """Give memory to the meta tensors. Unlike `to_empty`, this keeps ties, and the values of all other tensors."""
    drop_weak_references(model)
    for name, tensor in named_tensors(model).items():
        if local_part(tensor).is_meta and (names is None or name in names):
            empty = torch.empty(local_part(tensor).shape, dtype=tensor.dtype, device=device)
            _exchange(tensor, sharded_like(empty, tensor) if is_sharded(tensor) else empty)


def _exchange(tensor: Tensor, values: Tensor) -> None:
    """In the same object, which `.data` cannot do across the meta device."""
    values = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(values).update({key: value for key, value in vars(tensor).items() if key not in vars(values)})
    torch.utils.swap_tensors(tensor, values)
    attach_hooks_again(tensor)


class Initialiser:
    """Runs the modules' own initialisation on a twin of the model, a few modules at a time, on the host.

    Each group has its own seed, so the values depend neither on the number of processes nor on what else is loaded.
    """

    def __init__(self, model: nn.Module, given: Collection[str]) -> None:
        tensors = named_tensors(model)
        loaded = {id(tensors[name]) for name in given if name in tensors}
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        self._wanted = {name for key, name in first_names.items() if tensors[name].is_meta and key not in loaded}
        self._writes = {name: write_count(tensors[name]) for name in self._wanted}
        self._groups = _in_groups(model, {first_names[id(t)]: t for t in tensors.values() if t.is_meta})
        self._twin = copy.deepcopy(model, {id(t): _on_meta(t) for t in tensors.values()}) if self._wanted else model
        drop_weak_references(self._twin)

    @torch.no_grad()
    def fill(self, model: nn.Module, seed: int) -> list[str]:
        """Write the first values into the model, which has its memory by now, and may be sharded.

        Returns the tensors to which `build_model` had written more than that.
        """
        targets, unwritten, rewritten = named_tensors(model), [], []
        for number, group in enumerate(self._groups):
            if self._wanted.isdisjoint(group):
                continue
            seed_generators(derive_key(seed, "initialise", number))
            for name, values, writes in self._initialised(group):
                if name not in self._wanted:
                    continue
                if values.is_meta or (writes == 0 and (values.reshape(-1).view(torch.uint8) == UNWRITTEN).all()):
                    unwritten += [name] if values.numel() else []
                    continue
                if values.is_floating_point() and values.isnan().any():  # written in part, or from its own values
                    unwritten.append(name)
                if 0 < writes < self._writes[name]:
                    rewritten.append(name)
                local_part(targets[name]).copy_(
                    values[own_rows(targets[name])] if is_sharded(targets[name]) else values
                )
        if unwritten:
            raise UserError(
                f"build_model left {shortlist(unwritten)} on the meta device, and nothing gives them values. Set them "
                "in a reset_parameters() of their module, build them on the CPU, or load them with --init-from."
            )
        return rewritten

    def frozen(self, model: nn.Module) -> list[str]:
        """The frozen parameters among those that `fill` gives random values."""
        tensors = named_tensors(model)
        return [name for name in sorted(self._wanted) if _is_frozen_parameter(tensors[name])]

    def _initialised(self, group: list[str]) -> Iterator[tuple[str, Tensor, int]]:
        """Each tensor of the group, whole, with how often it was written. All else stays on the meta device."""
        before = {name: tensor for name, tensor in named_tensors(self._twin).items() if name in group}
        for tensor in before.values():
            marked = torch.full((tensor.nbytes,), UNWRITTEN, dtype=torch.uint8, device="cpu")
            _exchange(tensor, marked.view(tensor.dtype).view(tensor.shape))
        counts = {name: write_count(tensor) for name, tensor in before.items()}
        _initialise(self._twin, {id(tensor) for tensor in before.values()}, None)
        after = named_tensors(self._twin)
        for name in group:
            is_replaced = after[name] is not before[name]
            yield name, after[name], 0 if is_replaced else write_count(after[name]) - counts[name]
            _exchange(after[name], _on_meta(after[name]))


def _is_frozen_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _in_groups(model: nn.Module, tensors: dict[str, Tensor]) -> list[list[str]]:
    """The names of the tensors. Those of one module stay together, since one may be computed from another."""
    by_module: dict[str, list[str]] = {plain_name(name): [] for name, _ in model.named_modules(remove_duplicate=False)}
    for name in tensors:
        by_module[name.rpartition(".")[0]].append(name)
    groups: list[list[str]] = []
    size = GROUP_BYTES
    for names in filter(None, by_module.values()):
        if size >= GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1] += names
        size += sum(tensors[name].nbytes for name in names)
    return groups


def _initialise(module: nn.Module, chosen: set[int], of_model: Any) -> bool:
    """Children before their parents, as constructors run. Returns whether the module holds a chosen tensor.

    `_init_weights(module)` is how transformers, timm and nanoGPT initialise each module of a model.
    """
    of_model = getattr(module, "_init_weights", of_model)
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    inside = [_initialise(child, chosen, of_model) for child in module.children()]
    if not any(inside) and chosen.isdisjoint(map(id, own)):
        return False
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
    if of_model and inspect.signature(of_model).parameters:
        of_model(module)
    elif hasattr(module, "_init_weights"):
        module._init_weights()  # type: ignore[operator]  # noqa: SLF001
    return True


def note_unfilled(run: Run, names: list[str]) -> None:
    """For a new run: frozen parameters that get random values. --freeze says that they are meant to stay so."""
    run.built.unfilled = [name for name in names if name not in run.built.frozen]
    if not defines(run.task, "before_step"):
        _refuse(run, run.built.unfilled)


@contextmanager
def requiring_values(run: Run, model: nn.Module) -> Iterator[None]:
    """Collective. Around the first `before_step`, which must write to some parameter of each such part of the model."""
    names, run.built.unfilled = run.built.unfilled, []
    if not names:
        yield
        return

    def sums() -> dict[str, int]:
        tensors = named_tensors(model)
        return {name: int(sum_of_bits(tensors[name])) for name in names if name in tensors}

    before = sums()
    yield
    changed = [name for name, value in sums().items() if value != before[name]]
    # A copy may leave a tensor as it was, like a norm's weights of 1.
    parts = {name.partition(".")[0] for own in run.peers.gather(changed) for name in own}
    _refuse(run, [name for name in names if name.partition(".")[0] not in parts])


def _refuse(run: Run, names: list[str]) -> None:
    if names:
        hazard = Hazard(
            "initialisation",
            f"{shortlist(names, 6)} are frozen and on the meta device, so they stay at random first values: "
            "not at pretrained ones, nor at those of a module that they were copied from.",
            "Load them with --init-from, or copy them in before_step at step 0. To keep them random, freeze them "
            "there, or name them in --freeze.",
        )
        refuse(run.rules, hazard)


class CountingSkippedWrites(TorchFunctionMode):
    """`trunc_normal_` and `orthogonal_` return at once for a meta tensor. Within this, that counts as a write."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if result is True and getattr(function, "__self__", None) is torch.Tensor.is_meta:
            callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 4)
            if any(frame.f_globals is vars(nn.init) for frame, _ in callers):
                torch.autograd.graph.increment_version(args[0])
        return result
