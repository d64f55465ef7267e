"""Make the processes' copies of the model agree."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.context import Run
from accel_train.model.meta_device import allocate, meta_names, named_tensors
from accel_train.runtime.shards import is_sharded


@torch.no_grad()
def take_first_process_weights(run: Run, model: nn.Module) -> None:
    """Collective. As DDP does, since `from_pretrained` may load weights on the first process only."""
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
