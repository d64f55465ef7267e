"""Whether the gradient of a batch is that of its parts together."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from accel_train.base.batches import cloned, to_device
from accel_train.base.errors import UserError, shortlist
from accel_train.base.seeding import seed_generators
from accel_train.commands.check.findings import Finding
from accel_train.context import Run
from accel_train.data.fetching import fetch, make_batch
from accel_train.model.buffer_rollback import Backup
from accel_train.model.objective import check_terms, take_counts
from accel_train.task import Progress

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


def _terms(
    run: Run, model: nn.Module, batch: Any, progress: Progress, seed: int = 0
) -> dict[str, tuple[Term, float | None]]:
    """Each weighted term, with its count. The model and the task are left as they were."""
    task, device, backup = run.task, run.accelerator.device, Backup(run.task, model)
    counts = take_counts(task, batch)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    backup.take()
    seed_generators(0, device)
    torch.manual_seed(seed)
    with WithoutChance():
        losses = check_terms(
            task.losses(model, task.augment_batch(to_device(cloned(batch), device), progress), progress), device
        )
    found = {}
    for name, value in losses.items():
        if value.requires_grad and run.config.loss_weights.get(name, 1) and counts.get(name, 1):
            gradients = torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
            found[name] = Term(value.item(), torch.cat([g.flatten() for g in gradients])), counts.get(name)
    backup.restore()
    return found


def _whole_and_parts(run: Run, number: int) -> tuple[Any, list[Any]]:
    task, size = run.task, run.config.batch_size // PARTS
    if run.loader.stream is not None:
        samples = list(
            itertools.islice(itertools.cycle(run.loader.stream), number * size * PARTS, (number + 1) * size * PARTS)
        )
        return task.collate_samples(samples), [
            task.collate_samples(samples[n * size : (n + 1) * size]) for n in range(PARTS)
        ]
    pieces: list[list[Any]] = []
    for part in range(PARTS):
        pieces.append([])
        for draw in run.loader.sampler.draws((number * PARTS + part) * size, size):
            run.loader.set_epoch(draw)
            seed_generators(number if hasattr(draw.source.dataset, "__getitems__") else number * PARTS + part)
            pieces[-1].append(cloned(fetch(task, draw.source.name, draw.source.dataset, draw.indices)))
    return make_batch(task, [piece for part in pieces for piece in part]), [make_batch(task, part) for part in pieces]


def _first_mismatch(run: Run, model: nn.Module, progress: Progress) -> Finding | None:
    for number in range(BATCHES):
        at = Progress(progress.step + number, progress.fraction, 0, progress.phase)  # terms may alternate by step
        whole_batch, part_batches = _whole_and_parts(run, number)
        whole, again = (_terms(run, model, whole_batch, at, seed) for seed in (0, 1))
        parts = [_terms(run, model, batch, at) for batch in part_batches]
        for name, (term, _) in whole.items():
            if name not in again or not term.is_close(again[name][0]):
                return Finding(
                    "unknown", TOPIC, f"the term {name!r} differs from call to call, so splits cannot be compared."
                )
            if finding := _judge_term(name, term, [part[name] for part in parts if name in part]):
                return finding
    return None


def _judge_term(name: str, whole: Term, parts: list[tuple[Term, float | None]]) -> Finding | None:
    counts = [count or 1.0 for _, count in parts]
    is_counted = any(count is not None for _, count in parts)
    total = sum(counts) if is_counted else PARTS
    if parts and whole.is_close(
        _total([term.scaled(count / total) for (term, _), count in zip(parts, counts, strict=True)])
    ):
        return None
    if parts and whole.is_close(_total([term for term, _ in parts])):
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
        "FAULT", TOPIC, text, f"{fix} If it couples samples (a contrastive loss), keep --micro-batch-size fixed."
    )


def judge_micro_batch_size(run: Run, model: nn.Module, progress: Progress) -> Finding:
    try:
        mismatch = _first_mismatch(run, model, progress)
    except UserError as error:
        return Finding("unknown", TOPIC, f"parts of a batch cannot be joined to compare them. {error}")
    norms = {
        name: m for name, m in model.named_modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training
    }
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
