"""Losses over the whole global batch, like CLIP's, with the exact gradient under any split (GradCache).

All of a process's micro-batches but the first are embedded ahead, without gradients. The first one's pass gathers every
embedding and takes the loss, so its backward pass also leaves the gradient at the others' embeddings. Each of those
then runs again under the same seed, and hands that gradient on to the model.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_train.base.errors import UserError
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.model.buffer_rollback import rolled_back
from accel_train.runtime.root import root_of
from accel_train.task import Progress, defines
from accel_train.training.forward_pass import check_terms, prepare_batch
from accel_train.training.weighing import Weighing, weighted_sum


def embed_ahead(
    run: Run, objective: nn.Module, micro_batches: Sequence[MicroBatch], weighings: list[Weighing], progress: Progress
) -> list[Weighing]:
    """Embed the micro-batches if the task has `batch_losses`, and return weighings that carry the result.

    Collective if sharded.
    """
    if not defines(run.task, "batch_losses"):
        return weighings
    embeddings = StepEmbeddings(run, len(micro_batches))
    weighings = [w._replace(embeddings=Place(embeddings, n)) for n, w in enumerate(weighings)]
    if len(micro_batches) > 1:
        inside_ddp = root_of(objective)
        with rolled_back(run.task, inside_ddp.model), torch.no_grad():
            for micro, weighing in zip(micro_batches[1:], weighings[1:], strict=True):
                inside_ddp(prepare_batch(run, micro, progress, keep_original=True), progress, weighing)
    return weighings


def check_embeddings(embeddings: Any, samples: int) -> dict[str, Tensor]:
    if not isinstance(embeddings, Mapping):
        raise UserError(f"embed must return {{name: one row per sample}}, not {type(embeddings).__name__}.")
    for name, value in embeddings.items():
        if not isinstance(value, Tensor) or value.shape[:1] != (samples,):
            found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise UserError(
                f"embed gave {name!r} {found} for {samples} samples. Give a tensor with one row per sample."
            )
    return dict(embeddings)


def require_joinable(forms: list[dict[str, tuple[Any, ...]]]) -> None:
    """`forms` hold, for each micro-batch, the shape of a row and the dtype of each embedding."""
    if other := next((form for form in forms if form != forms[0]), None):
        raise UserError(
            f"embed gave {forms[0]} for one micro-batch and {other} for another, so they cannot be joined. "
            "Give the same names, row shapes and dtypes each time: pool or pad sequences to one length."
        )


def form_of(embeddings: Mapping[str, Tensor]) -> dict[str, tuple[Any, ...]]:
    return {name: (tuple(value.shape[1:]), str(value.dtype)) for name, value in embeddings.items()}


class StepEmbeddings:
    """What this process's micro-batches of one step share."""

    def __init__(self, run: Run, micro_batches: int) -> None:
        self._run, self._micro_batches = run, micro_batches
        self.ahead: list[dict[str, Tensor]] = []
        """Of each micro-batch but the first."""
        self.terms: dict[str, Tensor] = {}

    def first_pass(self, model: nn.Module, live: dict[str, Tensor], progress: Progress, weighing: Weighing) -> Any:
        """Collective. The weighted sum of the batch losses, or 0."""
        run = self._run
        everyone = run.peers.gather(([form_of(own) for own in (live, *self.ahead)], self._rows(live)))
        require_joinable([form for forms, _ in everyone for form in forms])
        joined = {}
        for name in sorted(live):
            own = torch.cat(
                [live[name], *(ahead[name].requires_grad_(live[name].requires_grad) for ahead in self.ahead)]
            )
            joined[name] = (
                own if run.peers.count == 1 else _GatherRows.apply(own, [rows for _, rows in everyone], run.peers.rank)
            )
        run.seed("batch_losses", progress.step)  # the same on every process
        given = run.task.batch_losses(model, {name: joined[name] for name in live}, progress)
        terms = check_terms("batch_losses", given, run.device)
        self.terms = {name: value.detach() for name, value in terms.items()}
        total = weighted_sum(terms, lambda name: weighing.weights.get(name, 1.0))
        return 0 if total is None else total * self._micro_batches  # which accelerator.backward divides by

    def _rows(self, live: dict[str, Tensor]) -> int:
        return sum(len(next(iter(own.values()), ())) for own in (live, *self.ahead))

    def later_pass(self, position: int, live: dict[str, Tensor]) -> Any:
        """A 0 whose gradient at the embeddings is the one that the first pass has left."""
        gradients = {name: value.grad for name, value in self.ahead[position - 1].items() if value.grad is not None}
        return sum(_WithGradient.apply(live[name], gradient) for name, gradient in gradients.items())


class Place:
    """One micro-batch among the step's. Not a dataclass, which DDP and FSDP would copy on its way in."""

    def __init__(self, step: StepEmbeddings, position: int) -> None:
        self.step, self.position = step, position


class _GatherRows(torch.autograd.Function):
    """Every process's rows in order. All processes take the same loss, so each has its own rows' whole gradient."""

    @staticmethod
    def forward(context: Any, own: Tensor, rows: list[int], rank: int) -> Tensor:
        context.rows, context.rank = rows, rank
        padded = torch.cat([own, own.new_zeros(max(rows) - len(own), *own.shape[1:])]).contiguous()
        parts = [torch.empty_like(padded) for _ in rows]
        # As bytes: gloo lacks some types.
        dist.all_gather([part.view(-1).view(torch.uint8) for part in parts], padded.view(-1).view(torch.uint8))
        return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.split(context.rows)[context.rank] * len(context.rows), None, None  # DDP divides by that number


class _WithGradient(torch.autograd.Function):
    """Ignores the gradient that arrives: the stored one already carries fp16's scale and every other factor."""

    @staticmethod
    def forward(context: Any, embedding: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        return embedding.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, None]:
        return context.gradient, None
