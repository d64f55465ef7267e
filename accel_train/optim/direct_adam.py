"""Adam's fused kernel, called directly: for a small model, torch's bookkeeping takes longer than the kernel."""

from typing import Any

import torch

MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class DirectAdam:
    """Steps an optimizer that `build_optimizer` made, to the same bits. Make a new one if its state is replaced."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, [self._group] = optimizer, optimizer.param_groups
        self._parameters: list[Any] = self._group["params"]
        self._moments: list[list[Any]] = []
        self._one = torch.ones(()) if self._parameters[0].is_cpu else 1  # a number would be wrapped once per tensor

    @staticmethod
    def suits(optimizer: torch.optim.Optimizer) -> bool:
        group = optimizer.param_groups[0]
        kinds = {(type(parameter), parameter.device, parameter.dtype) for parameter in group["params"]}
        is_plain = [kind for kind, _, _ in kinds] == [torch.nn.Parameter]
        return isinstance(optimizer, torch.optim.Adam) and bool(group["fused"]) and not group["amsgrad"] and is_plain

    def step(self) -> None:
        group, gradients = self._group, [parameter.grad for parameter in self._parameters]
        is_whole = all(gradient is not None for gradient in gradients)
        if not (is_whole and self._moments):
            self._optimizer.step()  # which also makes the state, and passes over parameters without a gradient
            if is_whole:
                self._moments = [[self._optimizer.state[p][name] for p in self._parameters] for name in MOMENTS]
            return
        means, squares, steps = self._moments
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
        beta1, beta2 = group["betas"]
        with torch.no_grad():
            torch._foreach_add_(steps, self._one)
            kernel(self._parameters, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **options)
