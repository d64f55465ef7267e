"""Variants by metrics, for a spreadsheet and for a paper."""

import re
from collections.abc import Sequence
from typing import Any

from accel_train.reporting.variants import Spread, Variant, as_text, best_of, direction_of

LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},  # after a line break, they would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def _columns(variants: Sequence[Variant]) -> dict[str, list[Spread | None]]:
    headlines = [variant.headline() for variant in variants]
    metrics = dict.fromkeys(metric for variant in variants for metric, _ in variant.spreads())
    return {metric: [own[metric][1] if metric in own else None for own in headlines] for metric in metrics}


def _weights_of(variant: Variant) -> str:
    scored = [(weights, spread) for metric, (weights, spread) in variant.headline().items() if weights != "training"]
    steps = sorted({step for _, spread in scored for step in spread.steps}) or [variant.runs[0].step]
    return f"{' and '.join(sorted({weights for weights, _ in scored})) or 'last'}, step {'/'.join(map(str, steps))}"


def as_rows(variants: Sequence[Variant]) -> list[list[Any]]:
    """A heading, and then a row per variant."""
    columns = _columns(variants)
    rows: list[list[Any]] = [
        ["variant", "seeds", *(f"{metric} {kind}" for metric in columns for kind in ("mean", "std")), "weights", "runs"]
    ]
    for variant, *spreads in zip(variants, *columns.values(), strict=True):
        numbers = [value for spread in spreads for value in (spread[:2] if spread else (None, None))]
        names = " ".join(run.name for run in variant.runs)
        rows.append([variant.name, len(variant.runs), *numbers, _weights_of(variant), names])
    return rows


def as_latex(variants: Sequence[Variant], left_out: Sequence[str]) -> str:
    """A tabular that needs no package. Each column's best mean is bold."""
    columns = {metric: own for metric, own in _columns(variants).items() if not metric.endswith("_baseline")}
    if len(columns) > 1:
        columns.pop("train/loss", None)
    arrows = {"min": r" $\downarrow$", "max": r" $\uparrow$", None: ""}
    rows = [
        ["variant", "seeds", *(_escaped(name) + arrows[direction_of(name, variants[0].runs[0])] for name in columns)]
    ]
    for number, variant in enumerate(variants):
        cells = [_cell(own[number], best_of(metric, own, variants)) for metric, own in columns.items()]
        rows.append([_escaped(variant.name), str(len(variant.runs)), *cells])
    heading, *body = (" & ".join(row) + r" \\" for row in rows)
    notes = [*(f"{variant.name}: {_weights_of(variant)}" for variant in variants), *left_out]
    lines = [f"% {' '.join(note.split())}" for note in notes]
    lines += [rf"\begin{{tabular}}{{lr{'c' * len(columns)}}}", r"\hline", heading, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _escaped(text: str) -> str:
    return "".join(LATEX.get(letter, letter) for letter in " ".join(text.split()))


def _cell(spread: Spread | None, best: float | None) -> str:
    if spread is None:
        return "--"
    mean, deviation = (text and re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot10^{\1\2}", text) for text in as_text(spread))
    if mean == "NaN":
        return mean
    mean = rf"\mathbf{{{mean}}}" if spread.mean == best else mean
    return rf"${mean} \pm {deviation}$" if deviation else f"${mean}$"
