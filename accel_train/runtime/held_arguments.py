"""Keep DDP and FSDP from rebuilding a module's arguments.

On CUDA they copy each list and dict among them, and move each tensor. So a batch would lose its class, lengths would
leave the host, and a block would append to a copy of its cache. Between `hold` and `release` they see only holders.
"""

from typing import Any

from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Held:
    def __init__(self, value: Any) -> None:
        self.value = value


def hold_from_here(module: nn.Module) -> None:
    """Call it on the wrapper, or after `fully_shard`, so that it comes before them."""
    module.register_forward_pre_hook(_hold_all, prepend=True, with_kwargs=True)


def release_from_here(module: nn.Module) -> None:
    """Call it on the wrapped module, or before `fully_shard`, so that it comes after them and before all else."""
    module.register_forward_pre_hook(_release_all, prepend=True, with_kwargs=True)


def _hold_all(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
    return _held(arguments), {name: _held(value) for name, value in keywords.items()}


def _release_all(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
    return _released(arguments), {name: _released(value) for name, value in keywords.items()}


def _held(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_held, value))
    # By the gradient of such a tensor FSDP learns that a block's backward pass is over, and frees the block.
    return value if isinstance(value, Tensor) and value.requires_grad else _Held(value)


def _released(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_released, value))
    return value.value if isinstance(value, _Held) else value
