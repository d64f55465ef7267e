"""Make the processes' copies of the model agree, and prove that they still do."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_train.base.errors import ONCE, StateLost, UserError, shortlist
from accel_train.base.fingerprints import sum_of_bits
from accel_train.base.hazards import FIRST_RULES
from accel_train.base.name_globs import named_parameters
from accel_train.base.torch_private import buffers_of, is_persistent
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
            broadcast(tensor, run.device)


@torch.no_grad()
def take_first_process_buffers(run: Run, model: nn.Module) -> None:
    """Collective. A cache that has grown with a process's own inputs stays that process's."""
    if run.peers.count == 1:
        return
    own = {
        (path, name): (buffer.shape, buffer.dtype, is_persistent(module, name))
        for path, module in model.named_modules()
        for name, buffer in buffers_of(module).items()
        if buffer is not None
    }
    forms = run.peers.gather(own)
    for (path, name), form in forms[0].items():
        module, (shape, dtype, is_saved) = model.get_submodule(path), form
        if is_saved and own.get((path, name)) != form:
            buffers_of(module)[name] = torch.empty(shape, dtype=dtype, device=run.device)
        if is_saved or all(other.get((path, name)) == form for other in forms):
            broadcast(getattr(module, name), run.device)


@torch.no_grad()
def share_renormed_rows(tables: list[Any]) -> None:
    """Collective. An embedding with `max_norm` has shrunk, on each process, only the rows that it looked up there."""
    for table in tables:
        smallest = table.weight.abs()
        dist.all_reduce(smallest, dist.ReduceOp.MIN)
        table.weight.copy_(smallest.copysign(table.weight))


def renormed_in(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm is not None]


def broadcast(tensor: Tensor, device: torch.device) -> None:
    """Collective. Give the tensor the first process's values."""
    if tensor.layout == torch.strided and 0 not in tensor.stride():
        shared = tensor.detach().to(device).contiguous()
        dist.broadcast(shared.reshape(-1).view(torch.uint8), src=0)  # as bytes: gloo lacks some types
        tensor.copy_(shared)


@torch.no_grad()
def require_equal_replicas(run: Run, model: nn.Module) -> None:
    """Collective. DDP averages gradients only, so copies that have once parted never meet again."""
    if run.peers.count == 1 or run.built.sharded_root is not None or run.is_trial:
        return
    parameters = named_parameters(model)
    parted = sorted({name for names in unlike_first(run, parameters) for name in names})
    fix = "Change parameters alike on every process: not in a forward pass, nor by the rank or a private generator."
    if run.rules == FIRST_RULES and (frozen := [name for name in parted if name not in run.built.ever_trainable]):
        parted = [name for name in parted if name not in frozen]
        text = f"The frozen {shortlist(frozen, 4)} differ by process; the first one's are saved. {fix}"
        log.warning(text, extra=ONCE)
    for name in parted:
        broadcast(first := parameters[name].clone(), run.device)
        own, wanted = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (parameters[name], first))
        gap = float((own - wanted).abs().max() / wanted.abs().max().clamp(min=1e-12))
        if any(gaps := [not each < ROUNDING for each in run.peers.gather(gap)]):
            raise StateLost(
                f"At step {run.state.logged_step}, process {gaps.index(True)} has other weights than the first, in "
                f"{shortlist(parted, 4)}. The last checkpoint is from before that. {fix} "
                "If the task does, suspect the hardware."
            )
        parameters[name].copy_(first)
        log.warning("Weights have rounded differently on some processes, which now take the first one's.", extra=ONCE)


def unlike_first(run: Run, tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Collective. For each process, the names of the tensors whose bits are not the first one's."""
    dense = {name: t for name, t in tensors.items() if t.layout == torch.strided and not is_sharded(t)}
    sums = [sum_of_bits(tensor).to(run.device) for tensor in dense.values()]
    everyone = run.peers.gather(dict(zip(dense, torch.stack(sums).tolist() if sums else [], strict=True)))
    return [[name for name, value in own.items() if value != everyone[0].get(name)] for own in everyone]
