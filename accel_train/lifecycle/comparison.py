"""Compare the steps that two launches took from one checkpoint, and name the first thing that differs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from accel_train.base.errors import shortlist
from accel_train.data.contents import differing
from accel_train.storage.notes import StepNote, TensorNote

Kind = Literal["batch", "rate", "term", "gradient", "weights", "buffers", "ema"]

CAUSES: dict[Kind, str] = {
    "batch": "a dataset, sampler or collator with state or a private random generator; files that have changed",
    "rate": "a scheduler, or a factor in a copied loop, whose state is not saved",
    "term": (
        "state in a global, in an attribute of the task or the model, or in a helper, that no state_dict holds; "
        "a private random generator"
    ),
    "gradient": "a hook or a requires_grad that was set once, and not again in this launch; an unsaved loss weight",
    "weights": "optimizer state that its state_dict leaves out; unsaved state in after_step or in a copied loop",
    "buffers": "a buffer that is updated from a counter, or from other state, that is not saved",
    "ema": "a copied loop that updates the EMA by state of its own",
}
SHARE_OF_UPDATE = 50
"""An update may differ by so many times the tolerance of the loss, since Adam divides by small gradients."""


@dataclass(frozen=True)
class Strictness:
    """How far two launches must agree. A tolerance is a share of the value: 0 for the same bits, None for any."""

    batches: float | None
    terms: float | None
    update: float | None
    """The gradient's norm, and the weights after it."""
    has_rates: bool = True
    has_buffers: bool = False

    def describe(self) -> str:
        parts = {
            "batches": self.batches,
            "rates": 0 if self.has_rates else None,
            "losses": self.terms,
            "weights": self.update,
        }
        compared = {name: tolerance for name, tolerance in parts.items() if tolerance is not None}
        return f"{', '.join(compared)}; {'up to rounding' if any(compared.values()) else 'bit for bit'}"


EXACT = Strictness(0, 0, 0, has_buffers=True)


@dataclass(frozen=True)
class Difference:
    kind: Kind
    step: int
    text: str

    def __str__(self) -> str:
        return f"in step {self.step}, {self.text}"

    @property
    def causes(self) -> str:
        return CAUSES[self.kind]


def first_difference(earlier: StepNote, now: StepNote, strictness: Strictness) -> Difference | None:
    """In the order of a step, so that it is the cause of whatever else differs."""
    found = [Difference(kind, now["step"], text) for kind, text in _differences(earlier, now, strictness)]
    if strictness.update is not None and all(difference.kind == "batch" for difference in found):
        return None  # like a time of loading, which training does not read
    return next(iter(found), None)


def _differences(earlier: StepNote, now: StepNote, strictness: Strictness) -> Iterator[tuple[Kind, str]]:
    if strictness.batches is not None:
        batches = [{str(number): each for number, each in enumerate(note["batches"])} for note in (earlier, now)]
        if numbers := differing(batches[0], batches[1], strictness.batches):
            yield "batch", f"the batch is another (micro-batch {shortlist(numbers, 4)})"
    if strictness.has_rates:
        for text in _other_numbers(earlier["rates"], now["rates"], 0 if strictness.update == 0 else 1e-6, floor=0):
            yield "rate", f"the rate {text}"
    if strictness.terms is not None:
        for text in _other_numbers(earlier["terms"], now["terms"], strictness.terms):
            yield "term", f"the loss term {text}"
    if strictness.update is None:
        return
    norms = [{"norm": note["gradient_norm"]} for note in (earlier, now)]
    for text in _other_numbers(norms[0], norms[1], strictness.update):
        yield "gradient", f"the gradient's {text}"
    if names := _other_tensors(earlier["weights"], now["weights"], earlier["before"], strictness.update):
        yield "weights", f"the weights after the update are others ({shortlist(names, 3)})"
    if strictness.has_buffers and (names := _other_tensors(earlier["buffers"], now["buffers"], {}, 0)):
        yield "buffers", f"the buffers are others ({shortlist(names, 3)})"
    if names := _other_tensors(earlier["ema"], now["ema"], earlier["before"], strictness.update):
        yield "ema", f"the EMA is another ({shortlist(names, 3)})"


def _other_numbers(
    earlier: Mapping[str, float], now: Mapping[str, float], tolerance: float, floor: float = 0.01
) -> Iterator[str]:
    """A value near 0 may be a difference of larger ones, so it counts as at least `floor`."""
    for name in {**earlier, **now}:
        if name not in earlier or name not in now:
            yield f"{name} is {'new' if name in now else 'missing'}"
            continue
        was, is_now = earlier[name], now[name]
        are_close = math.isclose(was, is_now, rel_tol=tolerance, abs_tol=floor * tolerance)
        if not are_close and (math.isfinite(was) or math.isfinite(is_now)):
            digits = next(n for n in (4, 9, 17) if f"{was:.{n}g}" != f"{is_now:.{n}g}")
            yield f"{name} was {was:.{digits}g} and is {is_now:.{digits}g}"


def _other_tensors(
    earlier: Mapping[str, TensorNote],
    now: Mapping[str, TensorNote],
    before: Mapping[str, list[float]],
    tolerance: float,
) -> list[str]:
    names = [name for name in earlier if name in now and earlier[name]["bits"] != now[name]["bits"]]
    if tolerance == 0:
        return names
    # Rounding alone can turn an update around where the gradient is next to 0, so only a majority counts, or
    # a value that is further off than any has moved.
    values = [
        (name, *each)
        for name in earlier
        if name in now
        for each in zip(before.get(name, ()), earlier[name]["values"], now[name]["values"], strict=False)
    ]
    largest_move = max((abs(was - start) for _, start, was, _ in values), default=0)
    if far := [
        name for name, _, was, is_now in values if abs(was - is_now) > 4 * largest_move + tolerance * abs(was) > 0
    ]:
        return list(dict.fromkeys(far))
    moved, apart = 0, []
    for name, start, was, is_now in values:
        moved += was != start
        allowed = min(0.5, SHARE_OF_UPDATE * tolerance) * abs(was - start) + 1e-3 * tolerance * abs(was)
        if abs(was - is_now) > allowed:
            apart.append(name)
    return list(dict.fromkeys(apart)) if len(apart) > moved / 2 > 0 else []
