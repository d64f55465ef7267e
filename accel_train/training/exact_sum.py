"""--distributed.exact-sum: add the micro-batches' gradients in an order that does not depend on the process count.

Write their number as `odd × 2^k`. Each run of `odd` micro-batches is added in turn, and those sums in a balanced binary
tree. With a power of two of processes each owns a whole subtree, and together they finish the tree.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.refused_pairs import RefusedPair, refuse_pairs
from accel_train.context import Run
from accel_train.model.buffer_rollback import BufferRollback
from accel_train.task import defines

Gradients = dict[nn.Parameter, Tensor]


class ExactSum:
    """Takes DDP's place. Gradients are whole once the last micro-batch's backward pass has returned."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        _refuse_what_is_not_covered(run)
        self._run, self._before = run, BufferRollback(run.task, model)
        self._count = run.loader.split.accumulation
        self._odd = self._count // (self._count & -self._count)
        self._done = 0
        self._subtrees: list[Gradients] = []

    def before_pass(self) -> None:
        if self._done == 0:
            self._before.take()

    @torch.no_grad()
    def after_pass(self, parameters: list[nn.Parameter]) -> None:
        """Collective after the step's last one."""
        self._done += 1
        if self._done % self._odd:
            return
        own = {p: p.grad.to_dense() for p in parameters if p.grad is not None}
        for parameter in own:
            parameter.grad = None
        leaves = self._done // self._odd
        while leaves % 2 == 0:  # as in counting in binary: each carry joins two subtrees of one size
            leaves, left = leaves // 2, self._subtrees.pop()
            own = left | {p: gradient.add_(left[p]) if p in left else gradient for p, gradient in own.items()}
        if self._done < self._count:
            self._subtrees.append(own)
            return
        self._done = 0
        # What forward passes leave behind depends on which micro-batches a process has taken.
        changed = self._before.changed() + (["the task's state_dict"] if self._before.has_task_changed() else [])
        has_changed, *is_used = self._run.peers.largest([float(bool(changed)), *(float(p in own) for p in parameters)])
        if has_changed:
            _refuse_state(self._run, changed)
        for bucket in self._buckets([parameter for parameter, used in zip(parameters, is_used, strict=True) if used]):
            self._finish(bucket, own)

    def _buckets(self, parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
        buckets: dict[torch.dtype, list[nn.Parameter]] = defaultdict(list)
        sizes: dict[torch.dtype, int] = defaultdict(int)
        for parameter in parameters:
            buckets[parameter.dtype].append(parameter)
            sizes[parameter.dtype] += parameter.nbytes
            if sizes[parameter.dtype] >= self._run.config.distributed.bucket_mb * 2**20:
                del sizes[parameter.dtype]
                yield buckets.pop(parameter.dtype)
        yield from buckets.values()

    def _finish(self, bucket: list[nn.Parameter], own: Gradients) -> None:
        gradients = [own.pop(p) if p in own else torch.zeros_like(p) for p in bucket]
        if (processes := self._run.peers.count) > 1:
            sizes = [gradient.numel() for gradient in gradients]
            padding = gradients[0].new_zeros(-sum(sizes) % processes)
            total = _tree_over_processes(torch.cat([*(g.reshape(-1) for g in gradients), padding]), processes)
            for gradient, part in zip(gradients, total.split([*sizes, len(padding)]), strict=False):
                gradient.copy_(part.view(gradient.shape))
        for parameter, gradient in zip(bucket, gradients, strict=True):
            parameter.grad = gradient.add_(0)  # -0 becomes 0, as it does where a process has added zeros


def _tree_over_processes(values: Tensor, processes: int) -> Tensor:
    """Each process adds up one slice of everyone's values, and then all gather the slices. As bytes, for gloo."""
    received = torch.empty_like(values)
    dist.all_to_all_single(received.view(torch.uint8), values.view(torch.uint8))
    rows = received.view(processes, -1)
    while len(rows) > 1:
        rows = rows[0::2] + rows[1::2]
    dist.all_gather(list(values.view(torch.uint8).view(processes, -1)), rows[0].view(torch.uint8))
    return values


def _refuse_state(run: Run, own: list[str]) -> None:
    """Collective. After the first step, the run finishes this one and saves before it ends."""
    refusal = RefusedPair("exact sum with state", shortlist(sorted(set().union(*run.peers.gather(own))), 4))
    if run.state.step == 0:
        raise refusal
    run.ending.failure = refusal


def _refuse_what_is_not_covered(run: Run) -> None:
    config, processes = run.config, run.peers.count
    if config.micro_batch_size in (None, "auto") and config.micro_batches is None:
        raise UserError(
            "--distributed.exact-sum needs micro-batches that do not follow from the number of processes. "
            "Add --micro-batch-size N, or --micro-batches N."
        )
    refuse_pairs(
        {
            "exact sum of any count": processes & (processes - 1),
            "exact sum in fp16": run.accelerator.scaler is not None,
            "exact sum synchronised": config.distributed.sync_batch_norm,
            "exact sum of batch losses": defines(run.task, "batch_losses"),
            "exact sum of shards": hasattr(run.loader.stream, "shard") or run.loader.splits_itself,
            "exact sum by the clock": config.minutes is not None,
        }
    )
