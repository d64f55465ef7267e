"""The private names of torch that we use, for lack of public ones.

`tests/runtime/test_threads.py` tests those for threads, and `tests/base/test_private_names.py` the others.
"""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._utils import ExceptionWrapper as ExceptionWrapper
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

AUTOGRAD_COMPILER = torch._functorch.config
"""The settings of torch.compile's autograd stage."""
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
"""On a CPU, `_foreach_add_` takes a list of these four times as fast as the number."""
_LIBRARIES = ctypes.PyDLL(torch._C.__file__)
"""torch's own OpenMP and, on x86, its MKL."""


def mkl_chooses_threads() -> bool:
    """Whether MKL may use fewer threads than it has. The first `torch.set_num_threads` ends that for good."""
    return hasattr(_LIBRARIES, "mkl_serv_get_dynamic") and bool(_LIBRARIES.mkl_serv_get_dynamic())


def set_threads(count: int) -> None:
    """`torch.set_num_threads`, but MKL keeps its choice. Without that, attention on a CPU takes twice as long."""
    if mkl_chooses_threads():
        _LIBRARIES.omp_set_num_threads(count)
        _LIBRARIES.mkl_serv_set_num_threads(count)  # also for threads that start later
    else:
        torch.set_num_threads(count)


def members_of(module: nn.Module) -> list[Any]:
    """The module's own tables of parameters and of children."""
    return [module._parameters, module._modules]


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


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything waits for a call of `step`: a hook, or a scheduler, which wraps the method."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks) or "step" in vars(optimizer)


def fused_adam(group: dict[str, Any], gradients: list[Any], states: list[dict[str, Any]]) -> None:
    """One step of Adam's fused kernel, on parameters of one device and dtype that all have a gradient and state."""
    means, squares, steps = map(list, zip(*map(itemgetter("exp_avg", "exp_avg_sq", "step"), states), strict=True))
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
    beta1, beta2 = group["betas"]
    with torch.set_grad_enabled(False):
        torch._foreach_add_(steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)
        kernel(group["params"], gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **options)


class ChecksItsOwnGradients:
    """A mix-in for optimizers: `GradScaler.step` sets their `found_inf` and `grad_scale`, and does not wait itself."""

    _step_supports_amp_scaling = True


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


def keep_caches_out_of_ddp(root: nn.Module) -> None:
    """DDP would broadcast non-persistent buffers too, whose sizes may follow each process's own inputs."""
    root._ddp_params_and_buffers_to_ignore = [  # type: ignore[assignment]
        f"{path}.{name}" for path, module in root.named_modules() for name in module._non_persistent_buffers_set
    ]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def attach_hooks_again(tensor: Tensor) -> None:
    """After `swap_tensors`, the object still lists them, and autograd no longer calls them."""
    if tensor._backward_hooks:
        tensor._backward_hooks = tensor._backward_hooks


def faithful_compilation() -> AbstractContextManager[Any]:
    """Within it, compiled code sees a hook that is added later, and draws from NumPy's own generator."""
    import torch._dynamo

    return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, use_numpy_random_stream=True)


def tell_worker_info(number: int, count: int, dataset: Any) -> None:
    """In a loader worker: what `get_worker_info` gives from here on."""
    workers = torch.utils.data._utils.worker
    workers._worker_info = workers.WorkerInfo(id=number, num_workers=count, seed=torch.initial_seed(), dataset=dataset)
