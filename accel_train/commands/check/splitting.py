"""Whether the gradient of a batch is that of its parts together."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.batches import cloned
from accel_train.base.errors import UserError, shortlist
from accel_train.base.seeding import seed_generators
from accel_train.base.torch_private import TorchDispatchMode, is_batch_norm
from accel_train.commands.check.findings import Finding
from accel_train.context import Run
from accel_train.data.fetching import fetch, make_batch
from accel_train.data.train_loader import MicroBatch
from accel_train.model.buffer_rollback import rolled_back
from accel_train.task import Progress
from accel_train.training.forward_pass import loss_terms, prepare_batch
from accel_train.training.passes import flat_gradient
from accel_train.training.weighing import take_counts

TOPIC = "micro-batch size"
PARTS, BATCHES = 4, 3
TOLERANCE = 2e-3
STAND_INS = {"rand": 0.6, "rand_like": 0.6, "randn": 0.7, "randn_like": 0.7, "bernoulli": 1, "bernoulli_": 1}


class WithoutChance(TorchDispatchMode):
    """Random draws rightly differ with the split. With a constant in their place, what still differs is a fault."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        numbers = [value for value in args if isinstance(value, int | float)]
        if name in STAND_INS:
            return result.fill_(STAND_INS[name])
        if name in ("normal_", "uniform_"):  # a mean and a deviation, or two ends; left out where they are 0 and 1
            first, second = numbers + [0, 1][len(numbers) :]
            return result.fill_(first + 0.6 * (second if name == "normal_" else second - first))
        if name == "normal":
            return result.zero_().add_(args[0])
        if name in ("randint", "randint_like"):
            return result.fill_((sum(numbers) - 1) // 2)  # between 0 or the lower end, and the upper one
        if name == "native_dropout":
            return args[0].clone(), result[1].fill_(True)
        return result


@dataclass(frozen=True)
class Term:
    value: float
    gradient: Tensor

    def scaled(self, factor: float) -> "Term":
        return Term(self.value * factor, self.gradient * factor)

    def is_close(self, other: "Term") -> bool:
        gap, length = (self.gradient - other.gradient).norm(), self.gradient.norm()
        return abs(self.value - other.value) <= TOLERANCE * abs(self.value) + 1e-7 and bool(
            gap <= TOLERANCE * length + 1e-7
        )


def _total(terms: list[Term]) -> Term:
    return Term(sum(term.value for term in terms), torch.stack([term.gradient for term in terms]).sum(0))


Part = tuple[Term, float, bool]
"""A term of one batch, how many things its mean runs over, and whether `counts` said so."""


def _terms(run: Run, model: nn.Module, micro: MicroBatch, progress: Progress, seed: int = 0) -> dict[str, Part]:
    """Each term that has a weight. The model and the task are left as they were."""
    counts = take_counts(run.task, micro.batch)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found = {}
    with rolled_back(run.task, model):
        with WithoutChance():
            batch = prepare_batch(run, micro, progress, keep_original=True)
            torch.manual_seed(seed)  # a draw that has no stand-in then shows as a difference from call to call
            losses = loss_terms(run, model, batch, progress)
        for name, value in losses.items():
            if value.requires_grad and run.config.loss_weights.get(name, 1) and counts.get(name, 1):
                term = Term(value.item(), flat_gradient(value, parameters))
                found[name] = term, counts.get(name, micro.size), name in counts
    return found


def _whole_and_parts(run: Run, number: int) -> tuple[MicroBatch, list[MicroBatch]]:
    task, size = run.task, run.config.batch_size // PARTS

    def micro_batch(pieces: list[Any], samples: int) -> MicroBatch:
        return MicroBatch(0, make_batch(task, pieces), [("train", list(range(samples)))], samples)

    if run.loader.stream is not None:
        stream = itertools.cycle(run.loader.stream)
        samples = list(itertools.islice(stream, number * size * PARTS, (number + 1) * size * PARTS))
        return micro_batch([samples], size * PARTS), [
            micro_batch([samples[n * size : (n + 1) * size]], size) for n in range(PARTS)
        ]
    if run.loader.lists:  # only the samples of one list are sure to go together
        [draw] = run.loader.draws(0, number)
        size = -(-len(draw.indices) // PARTS)
        draws = [[draw._replace(indices=draw.indices[n : n + size])] for n in range(0, len(draw.indices), size)]
    else:
        draws = [list(run.loader.sampler.draws((number * PARTS + part) * size, size)) for part in range(PARTS)]
    pieces: list[list[Any]] = []
    for part, own in enumerate(draws):
        pieces.append([])
        for draw in own:
            run.loader.set_epoch(draw)
            seed_generators(number if hasattr(draw.source.dataset, "__getitems__") else number * PARTS + part)
            pieces[-1].append(cloned(fetch(task, draw.source.name, draw.source.dataset, draw.indices)))
    sizes = [sum(len(draw.indices) for draw in own) for own in draws]
    whole = micro_batch([piece for part in pieces for piece in part], sum(sizes))
    return whole, [micro_batch(part, samples) for part, samples in zip(pieces, sizes, strict=True)]


def _first_mismatch(run: Run, model: nn.Module, progress: Progress) -> Finding | None:
    for number in range(BATCHES):
        at = Progress(progress.step + number, progress.fraction, 0, progress.phase)  # terms may alternate by step
        whole_batch, part_batches = _whole_and_parts(run, number)
        whole, again = (_terms(run, model, whole_batch, at, seed) for seed in (0, 1))
        parts = [_terms(run, model, batch, at) for batch in part_batches]
        for name, (term, _, _) in whole.items():
            if name not in again or not term.is_close(again[name][0]):
                return Finding(
                    "unknown", TOPIC, f"the term {name!r} differs from call to call, so splits cannot be compared."
                )
            if finding := _judge_term(name, term, [part[name] for part in parts if name in part], whole_batch.size):
                return finding
    return None


def _judge_term(name: str, whole: Term, parts: list[Part], samples: int) -> Finding | None:
    is_counted = any(is_counted for _, _, is_counted in parts)
    total = sum(count for _, count, _ in parts) if is_counted else samples
    if parts and whole.is_close(_total([term.scaled(count / total) for term, count, _ in parts])):
        return None
    if parts and whole.is_close(_total([term for term, _, _ in parts])):
        return Finding(
            "FAULT", TOPIC, f"the term {name!r} is a sum, so it grows with the micro-batch.", "Take the mean."
        )
    text = f"the term {name!r} has another gradient when the batch is split."
    fix = (
        f"Make counts give for {name!r} exactly the number that its mean divides by."
        if is_counted
        else f"If it is a masked mean, add `def counts(self, batch): return {{{name!r}: mask.sum()}}`."
    )
    return Finding(
        "FAULT", TOPIC, text, f"{fix} If it couples samples (a contrastive loss), move it to embed and batch_losses."
    )


def judge_micro_batch_size(run: Run, model: nn.Module, progress: Progress) -> Finding:
    try:
        mismatch = _first_mismatch(run, model, progress)
    except UserError as error:
        return Finding("unknown", TOPIC, f"parts of a batch cannot be joined to compare them. {error}")
    norms = {name: m for name, m in model.named_modules() if is_batch_norm(m) and m.training}
    if mismatch and norms:
        for module in norms.values():
            module.eval()
        without_norms = _first_mismatch(run, model, progress)
        for module in norms.values():
            module.train()
        text = f"batch norm ({shortlist(norms, 3)}) makes each sample depend on its micro-batch."
        fix = "Use GroupNorm or LayerNorm, or --freeze those layers; or keep --micro-batch-size fixed."
        if without_norms and without_norms.verdict == "FAULT":
            text, fix = f"{text} Besides, {without_norms.text}", f"{fix} {without_norms.fix}"
        return Finding("FAULT", TOPIC, text, fix)
    return mismatch or Finding("ok", TOPIC, "a split batch gives the same gradient as a whole one.")
