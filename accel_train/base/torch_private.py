"""The private names of torch that we use, for lack of public ones. `tests/base/test_private_names.py` tests each."""

from collections.abc import Callable, Sequence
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


def write_count(tensor: Tensor) -> int:
    """How often the tensor was written in place, other than through `.data`."""
    return tensor._version


def after_this_backward_pass(function: Callable[[], None]) -> None:
    """From within a backward pass: call it once all gradients have arrived, as DDP has its own work done."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def total_norm(gradients: list[Tensor]) -> Tensor:
    """`get_total_norm`, to the same bits. For a small model, that sorts its tensors longer than it measures them."""
    if {(type(g), g.device, g.dtype) for g in gradients} != {(Tensor, gradients[0].device, gradients[0].dtype)}:
        return nn.utils.get_total_norm(gradients)
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))).detach()


def is_in_backward_pass() -> bool:
    """Whether autograd is calling, as it does when it recomputes activations."""
    return torch._C._current_graph_task_id() != -1


def has_state_hooks(module: nn.Module) -> bool:
    """Whether the module itself does more than copy tensors, when its state is saved or loaded."""
    methods = ("load_state_dict", "_load_from_state_dict", "state_dict", "_save_to_state_dict")
    hooks = module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks, module._state_dict_hooks
    return any(hooks) or any(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)


def drop_weak_references(model: nn.Module) -> None:
    """Recurrent layers keep them to their weights, and `swap_tensors` refuses those. torch's own `to` does the same."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module._flat_weight_refs = [None] * len(module._flat_weight_refs)
