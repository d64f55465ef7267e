"""The private names of torch that we use, for lack of public ones. `tests/base/test_private_names.py` tests each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._utils import ExceptionWrapper as ExceptionWrapper
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers. Writing to it is ten times as fast as `setattr`, and runs no hooks."""
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors with one kernel launch."""
    torch._foreach_copy_(list(targets), list(sources))


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def caches_autograd_graphs() -> bool:
    return torch._functorch.config.enable_autograd_cache


def cache_autograd_graphs(is_on: bool) -> None:
    torch._functorch.config.enable_autograd_cache = is_on


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything waits for a call of `step`: a hook, or a scheduler, which wraps the method."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks) or "step" in vars(optimizer)


def fused_adam(group: dict[str, Any], gradients: list[Any], states: list[dict[str, Any]], one: Tensor | int) -> None:
    """One step of Adam's fused kernel, on parameters of one device and dtype that all have a gradient and state."""
    means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
    beta1, beta2 = group["betas"]
    with torch.no_grad():
        torch._foreach_add_(steps, one)
        kernel(group["params"], gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **options)


class ChecksItsOwnGradients:
    """A mix-in for optimizers. `GradScaler.step` waits for the device to look for infinities, unless told not to."""

    def are_gradients_checked(self) -> bool:
        raise NotImplementedError

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self.are_gradients_checked()


def start_fsdp_at(root: Any) -> None:
    """Make this module FSDP's root now, or a block that evaluation calls first would take itself for the root."""
    root._get_fsdp_state()._lazy_init()


@contextmanager
def fsdp_kept_whole(root: nn.Module) -> Iterator[None]:
    """Collective. Gather every sharded parameter, and keep it so whatever the model's forward passes do."""
    from torch.distributed.fsdp import FSDPModule

    states = [module._get_fsdp_state() for module in root.modules() if isinstance(module, FSDPModule)]
    groups = [group for state in states for group in _parameter_groups(state)]
    after_forward = [group.post_forward_mesh_info for group in groups]
    for group in groups:
        group.post_forward_mesh_info = None  # as set_reshard_after_forward(False), which cannot be undone exactly
        group.unshard()
        group.wait_for_unshard()
        group._to_sharded = lambda: None  # which a task's call of state_dict would do, on its process alone
    try:
        yield
    finally:
        for group, setting in zip(groups, after_forward, strict=True):
            del group._to_sharded
            group.reshard()
            group.post_forward_mesh_info = setting
        states[0]._comm_ctx.post_forward_order.clear()
        for group in groups:
            group._post_forward_indices.clear()


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.9 has one at most
