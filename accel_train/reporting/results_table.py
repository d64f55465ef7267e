"""The scores on a report's page. Each stands under the name of its set, its weights and its step."""

import math
from collections.abc import Sequence
from html import escape

from accel_train.base.errors import counted
from accel_train.reporting.charts import color_of, dashes_of
from accel_train.reporting.variants import Spread, Variant, as_text, best_of

Row = list[Spread | None]
"""A cell per variant."""


def line_sample(number: int) -> str:
    style = dashes_of(number).replace("dashdot", "double")
    return f'<i class="line" style="border-top-color:{color_of(number)};border-top-style:{style}"></i>'


def breakable(name: str) -> str:
    return escape(name).replace("/", "/<wbr>").replace("_", "_<wbr>").replace("=", "=<wbr>")


def results_table(variants: Sequence[Variant], compared: int, has_colors: bool) -> str:
    """Of the first `compared` variants, the better value is marked."""
    spreads, sets = [variant.spreads() for variant in variants], dict[tuple[str, str], dict[str, Row]]()
    for metric, weights in dict.fromkeys(key for own in spreads for key in own):
        sets.setdefault((metric.rpartition("/")[0], weights), {})[metric] = [
            own.get((metric, weights)) for own in spreads
        ]
    bodies = [_body(*key, rows, variants, compared) for key, rows in sets.items()]
    has_repeats = any(len(variant.runs) > 1 for variant in variants)
    if len(variants) == 1 and not has_repeats:
        return f'<div class="sets">{"".join(f"<table>{body}</table>" for body in bodies)}</div>' if bodies else ""
    heads = []
    for number, variant in enumerate(variants):
        runs = counted(len(variant.runs), "run") if len(variant.runs) > 1 else variant.runs[0].name
        below = "" if runs == variant.name else f"<small>{escape(runs)}</small>"
        heads.append(f"<th>{line_sample(number) if has_colors else ''}{breakable(variant.name)}{below}</th>")
    note = '<p class="note">Mean ± standard deviation over seeds or folds.</p>' if has_repeats else ""
    head = f"<thead><tr><th></th>{''.join(heads)}</tr></thead>"
    return f'<div class="wide"><table>{head}{"".join(bodies)}</table></div>{note}'


def _body(name: str, weights: str, rows: dict[str, Row], variants: Sequence[Variant], compared: int) -> str:
    steps = {step for row in rows.values() for spread in row if spread for step in spread.steps}
    label = "while training" if weights == "training" else f"{weights} weights"
    if len(steps) == 1:
        label += f", step {min(steps):,}"
    lines = [f'<tr class="set"><th colspan="{1 + len(variants)}">{escape(name)} <small>{label}</small></th></tr>']
    # A baseline that is the same for all stands beside its metric.
    baselines = {
        metric: as_text(shared.popitem()[1])[0]
        for metric in rows
        if len(shared := {f"{own.mean:.5g}": own for own in rows.get(f"{metric}_baseline", ()) if own}) == 1
    }
    for metric, row in rows.items():
        if metric.endswith("_baseline") and metric.removesuffix("_baseline") in baselines:
            continue
        best = best_of(metric, row[:compared], variants)
        cells = [_cell(own, best if number < compared else None, len(steps) > 1) for number, own in enumerate(row)]
        beside = f' <span class="note number">baseline {baselines[metric]}</span>' if metric in baselines else ""
        lines.append(f"<tr><th>{escape(metric.rpartition('/')[2])}{beside}</th>{''.join(cells)}</tr>")
    return f"<tbody>{''.join(lines)}</tbody>"


def _cell(spread: Spread | None, best: float | None, shows_step: bool) -> str:
    if spread is None:
        return "<td></td>"
    text, deviation = as_text(spread)
    if math.isnan(spread.mean):
        text = f'<span class="nan">{text}</span>'
    elif spread.mean == best:
        text = f'<b class="better" title="the best">{text}</b>'
    if deviation:
        text += f' <span class="spread">± {deviation}</span>'
    if shows_step:
        text += f"<small>step {'–'.join(f'{step:,}' for step in sorted({spread.steps[0], spread.steps[-1]}))}</small>"
    return f'<td class="number">{text}</td>'
