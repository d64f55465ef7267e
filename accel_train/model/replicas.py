"""Make the processes' copies of the model agree, and prove that they still do."""

import logging
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.hazards import warn_of
from accel_train.base.name_globs import named_parameters
from accel_train.context import Run
from accel_train.model.meta_device import allocate, meta_names, named_tensors
from accel_train.runtime.shards import is_sharded

log = logging.getLogger(__name__)
ROUNDING = 1e-5
"""Kernels that are not deterministic, or GPUs of two kinds, may part the copies by this share of a tensor's size."""


@torch.no_grad()
def take_first_process_weights(run: Run, model: nn.Module) -> None:
    """Collective. As DDP does, since `from_pretrained` may load weights on the first process only."""
    if run.peers.count == 1:
        return
    on_first, *on_others = map(set, run.peers.gather(meta_names(model)))
    if missing := sorted({name for names in on_others for name in on_first - names}):
        raise UserError(
            f"build_model left {shortlist(missing)} on the meta device on the first process only. "
            "Build them alike on every process."
        )
    allocate(model, torch.device("cpu"), set(meta_names(model)) - on_first)
    for tensor in {id(tensor): tensor for tensor in named_tensors(model).values()}.values():
        if not (is_sharded(tensor) or tensor.is_meta):
            broadcast(tensor, run.accelerator.device)


def broadcast(tensor: Tensor, device: torch.device) -> None:
    """Collective. Give the tensor the first process's values."""
    if tensor.layout == torch.strided and 0 not in tensor.stride():
        shared = tensor.detach().to(device).contiguous()
        dist.broadcast(shared.reshape(-1).view(torch.uint8), src=0)  # as bytes: gloo lacks some types
        tensor.copy_(shared)


@torch.no_grad()
def require_equal_replicas(run: Run, model: nn.Module) -> None:
    """Collective. DDP averages gradients only, so copies that have once parted never meet again."""
    if run.peers.count == 1 or run.built.sharded_root is not None or run.config._is_trial:
        return
    parameters = named_parameters(model)
    parted = sorted({name for names in unlike_first(run, parameters) for name in names})
    fix = "Change parameters alike on every process: with no private generator, and no look at the rank or the batch."
    if (others := [n for n in parted if n not in run.built.ever_trainable]) and run.trace.is_first("frozen differ"):
        warn_of(
            "process count", f"The frozen {shortlist(others, 4)} differ by process; the first one's are saved.", fix
        )
    for name in (name for name in parted if name in run.built.ever_trainable):
        broadcast(first := parameters[name].clone(), run.accelerator.device)
        gap = float((parameters[name] - first).abs().max() / first.abs().max().clamp(min=1e-12))
        if any(gaps := [not each < ROUNDING for each in run.peers.gather(gap)]):
            run.trace.is_between_steps = False  # there is nothing good to save
            raise UserError(
                f"At step {run.state.logged_step}, process {gaps.index(True)} has other weights than the first, in "
                f"{shortlist(parted, 4)}. The last checkpoint is from before that. {fix} "
                "If the task does, suspect the hardware."
            )
        parameters[name].copy_(first)
        if run.trace.is_first("replicas round apart"):
            log.warning(f"{name} has rounded differently on some processes, which now take the first one's values.")


def unlike_first(run: Run, tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Collective. For each process, the names of the tensors whose bits are not the first one's."""
    dense = {name: t for name, t in tensors.items() if t.layout == torch.strided and not is_sharded(t)}
    sums = [_sum_of_bits(tensor).to(run.accelerator.device) for tensor in dense.values()]
    everyone = run.peers.gather(dict(zip(dense, torch.stack(sums).tolist() if sums else [], strict=True)))
    return [[name for name, value in own.items() if value != everyone[0].get(name)] for own in everyone]


def _sum_of_bits(tensor: Tensor) -> Tensor:
    words = tensor.detach().contiguous().view(-1).view(torch.int32 if tensor.element_size() >= 4 else torch.uint8)
    return words.sum(dtype=torch.int32)  # which wraps around, and needs no wider copy
