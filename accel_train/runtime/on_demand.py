"""Run a sharded model on each process independently, gathering one block at a time.

FSDP gathers a block as its forward pass begins, so all processes must call the same blocks in the same order. In
evaluation they do not: one has a batch more, generates a longer text, or draws the pictures alone. Here a process first
says what it needs, and all take part in gathering whatever any of them has asked for, until all have finished.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from accel_train.base.batches import map_leaves
from accel_train.runtime.collectives import Peers
from accel_train.runtime.fsdp import note_gradient_dtypes, run_root_idle
from accel_train.runtime.shards import is_sharded

log = logging.getLogger(__name__)
FINISHED, EVERYTHING = -1, -2
WITHOUT_VALUES = {
    "size",
    "dim",
    "numel",
    "stride",
    "element_size",
    "is_floating_point",
    "is_complex",
    "__len__",
    "__hash__",
}
"""Methods of a tensor that need no gathering, like most of its attributes."""
ATTRIBUTES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}


@contextmanager
def gathering_on_demand(root: Any, peers: Peers) -> Iterator[None]:
    """Collective at its ends. Within it, each process may use the model as it likes, without writing to it."""
    gatherer = _Gatherer(root, peers)
    # Frozen meanwhile: a backward pass of the task's would reduce their gradients, on this process alone.
    trainable = [parameter for parameter in root.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    root.unshard()
    try:
        with ExitStack() as stack:
            for block in gatherer.blocks:
                stack.enter_context(block.register_forward_pre_hook(gatherer.before_block, prepend=True))
            stack.enter_context(_WholeParameters(gatherer))
            yield
    except Exception:
        gatherer.finish()  # the others may be waiting for this process's part
        raise
    else:
        gatherer.finish()
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
    note_gradient_dtypes(root)


class _Gatherer:
    """What can be asked for has a number: first the blocks, and then the single parameters."""

    def __init__(self, root: Any, peers: Peers) -> None:
        from torch.distributed.fsdp import FSDPModule

        self._root, self._peers = root, peers
        places = {module: _first_parameter(module) for module in root.modules() if isinstance(module, FSDPModule)}
        self._places: dict[Any, Any] = {block: place for block, place in places.items() if place and block is not root}
        self.blocks: list[Any] = list(self._places)
        self._parameters: list[Any] = [parameter for parameter in root.parameters() if is_sharded(parameter)]
        self._numbers = {id(item): number for number, item in enumerate([*self.blocks, *self._parameters])}
        self._keeps_everything = False
        self.is_serving = False

    def _is_whole(self, block: nn.Module) -> bool:
        return not is_sharded(getattr(*self._places[block]))

    def before_block(self, block: nn.Module, _: Any) -> None:
        if torch.is_grad_enabled() and not self._keeps_everything:
            self._exchange(EVERYTHING)  # a backward pass would gather blocks again, without asking
        if not self._is_whole(block):
            self._exchange(self._numbers[id(block)])  # FSDP then finds it gathered already

    def whole(self, value: Any) -> Any:
        number = self._numbers.get(id(value)) if is_sharded(value) else None
        return value if number is None else self._exchange(number)[1]

    def finish(self) -> None:
        while self._exchange(FINISHED)[0]:
            pass
        if self._keeps_everything:
            self._set_resharding(True)
        for block in self.blocks:
            block.reshard()
        self._root.reshard()
        run_root_idle(self._root)

    def _exchange(self, own: int) -> tuple[bool, Any]:
        """Serve one request of each process. Returns whether there was any, and this one's parameter."""
        self.is_serving, answer = True, None
        try:
            requests = sorted(set(self._peers.gather_number(own)) - {FINISHED})
            with self._peers.together(), torch.no_grad():
                for number in requests:
                    if number == EVERYTHING:
                        self._gather_everything()
                    elif number < len(self.blocks):
                        self._gather_block(self.blocks[number], keep=number == own)
                    else:
                        whole = self._parameters[number - len(self.blocks)].full_tensor()
                        answer = whole if number == own else answer
        finally:
            self.is_serving = False
        return bool(requests), answer

    def _gather_block(self, block: Any, keep: bool) -> None:
        was_whole = self._is_whole(block)
        if was_whole:  # this process is inside it, and FSDP would leave it out of the gathering
            block.reshard()
        block.unshard()
        if not (keep or was_whole):
            block.reshard()

    def _gather_everything(self) -> None:
        if not self._keeps_everything:
            log.debug("Evaluation takes derivatives, so it gathers the whole model.")
            for block in self.blocks:
                self._gather_block(block, keep=True)
            self._keeps_everything = True
            self._set_resharding(False)

    def _set_resharding(self, is_on: bool) -> None:
        self._root.set_reshard_after_backward(is_on)
        for block in self.blocks:
            block.set_reshard_after_forward(is_on, recurse=False)


def _first_parameter(module: Any) -> tuple[nn.Module, str] | None:
    """The owner and name of a parameter that is gathered with this block, and not with one inside it."""
    from torch.distributed.fsdp import FSDPModule

    for name, _ in module.named_parameters(recurse=False):
        return module, name
    inner = (_first_parameter(child) for child in module.children() if not isinstance(child, FSDPModule))
    return next(filter(None, inner), None)


class _WholeParameters(TorchFunctionMode):
    """Gives a whole copy to each operation on a block's parameter outside that block's forward pass."""

    def __init__(self, gatherer: _Gatherer) -> None:
        super().__init__()
        self._gatherer = gatherer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            needs_values = name == "__get__" and getattr(function.__self__, "__name__", "") in ATTRIBUTES_WITH_VALUES
        else:
            needs_values = name not in WITHOUT_VALUES and not self._gatherer.is_serving
        if needs_values and any(map(_holds_shard, (*args, *kwargs.values()))):
            args, kwargs = map_leaves(self._gatherer.whole, (args, kwargs))
        return function(*args, **kwargs)


def _holds_shard(argument: Any) -> bool:
    return any(map(is_sharded, argument if isinstance(argument, list | tuple) else [argument]))
