"""One self-contained page about a run, or about several side by side."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from accel_train.base.errors import counted
from accel_train.config.conversion import flatten
from accel_train.config.privacy import for_sharing
from accel_train.reporting import charts
from accel_train.reporting.charts import Chart, Marks
from accel_train.reporting.results_table import breakable, line_sample, results_table
from accel_train.reporting.run_summary import RunSummary
from accel_train.reporting.variants import Variant, differing_keys, find_variants
from accel_train.storage import layout

MAX_MEDIA_BYTES, MOST_CHARTS = 8 * 2**20, 60
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
HEAD = (
    '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
)
"""How every report begins, those of earlier releases too."""
STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1180px; margin: 1.5em auto; padding: 0 1em; }
h1 { font-size: 1.5em; margin-bottom: .1em; } h2 { font-size: 1.15em; margin: 1.6em 0 .5em; }
h1, li, p, figcaption, .text { overflow-wrap: anywhere; } p { margin: .3em 0; }
small, .note { opacity: .7; font-size: .85em; font-weight: normal; } td small, th small { display: block; }
.warnings { border-left: 4px solid #d97706; background: #d977061a; padding: .6em 1em .6em 2em; margin: 1em 0; }
.wide { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3em 1.3em .3em 0; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top; }
tbody th { font-weight: 500; position: sticky; left: 0; background: Canvas; } .text { min-width: 7em; }
.number { white-space: nowrap; } .better { background: #05966926; border-radius: 3px; padding: 0 .2em; }
.sets { display: flex; flex-wrap: wrap; gap: 0 2.5em; align-items: flex-start; }
tbody .set th { padding-top: 1em; font-weight: bold; position: static; } .set small { display: inline; }
.nan { color: #dc2626; font-weight: bold; } summary { cursor: pointer; margin: 1em 0; }
.line { display: inline-block; width: 1.2em; margin-right: .35em; vertical-align: middle; border-top: 3px; }
.legend span { display: inline-block; margin-right: .9em; } .legend { font-size: .8em; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(320px, 100%), 1fr)); gap: 1.4em; }
.media { display: flex; flex-wrap: wrap; gap: 1em; } .media figure { max-width: 100%; }
figure { margin: 0; } figcaption { font-size: .9em; margin-bottom: .2em; }
img { max-width: 100%; min-width: 128px; } pre { white-space: pre-wrap; border: 1px solid var(--line); padding: .6em; }
svg text { font-size: 8.5px; fill: currentColor; opacity: .8; }
@media (max-width: 500px) { table { font-size: .85em; } th, td { padding-right: .7em; } .spread { display: block; } }
"""


def is_report(path: Path) -> bool:
    """Whether this page is one of ours, which a newer one may replace."""
    with path.open("rb") as file:
        return file.read(len(HEAD)) == HEAD.encode()


def report_of(runs: Sequence[RunSummary], unread: Sequence[str] = ()) -> str:
    """`unread` says which folders could not be read, and why."""
    variants, left_out = find_variants(runs)
    shown, is_single = [*variants, *(variant for variant, _ in left_out)], len(runs) == 1
    warnings = [text if is_single else f"{run.name}: {text}" for run in runs for text in run.warnings]
    if not is_single:
        warnings += [f"{variant.name} stands apart, since {reason}." for variant, reason in left_out]
    title = runs[0].name if is_single else f"{counted(len(runs), 'run')}, {counted(len(variants), 'variant')}"
    state = f"{'Finished' if runs[0].is_finished else 'Not finished,'} at step {runs[0].step:,}."
    every_chart, names = charts_of(shown), [run.name for run in runs]
    pictures = [
        _media(tag if is_single else f"{run.name}: {tag}", run.media[tag])
        for tag in _keys(run.media for run in runs)
        for run in (variant.runs[0] for variant in shown)
        if tag in run.media
    ]
    settings, differing = [variant.settings for variant in shown], differing_keys([v.settings for v in shown])
    each_run = [Variant(run.name, [run], {}) for run in runs]

    def figures(is_timing: bool) -> str:
        own = [chart for chart in every_chart if chart.title.startswith("perf/") == is_timing]
        drawn, rest = "".join(_figure(chart, shown) for chart in own[:MOST_CHARTS]), len(own) - MOST_CHARTS
        note = f'<p class="note">TensorBoard and {layout.HISTORY} have {rest:,} more.</p>' if rest > 0 else ""
        return f'<div class="charts">{drawn}</div>{note}' if own else ""

    sections = {
        "Results": results_table(shown, len(variants), has_colors=True),
        "Settings that differ": differing and _table([variant.name for variant in shown], settings, differing),
        "Latest pictures": pictures and f'<div class="media">{"".join(pictures)}</div>',
        "Curves": figures(is_timing=False),
    }
    details = {
        "Each run's results": len(runs) > len(shown) and results_table(each_run, 0, has_colors=False),
        "Speed and memory": figures(is_timing=True),
        "Last launch": _table(names, [run.last_launch for run in runs]),
        "Every setting": _table(names, [flatten(for_sharing(run.settings)) for run in runs]),
    }
    items = "".join(f"<li>{escape(text)}</li>" for text in (*warnings, *unread))
    parts = [
        f"{HEAD}<title>{escape(title)}</title><style>{STYLE}</style></head><body><h1>{escape(title)}</h1>",
        f"<p>{state}</p>" if is_single else "",
        f'<ul class="warnings">{items}</ul>' if items else "",
        *(f"<h2>{name}</h2>{body}" for name, body in sections.items() if body),
        *(f"<details><summary>{name}</summary>{body}</details>" for name, body in details.items() if body),
    ]
    return "\n".join([*parts, "</body></html>\n"])


def _keys(columns: Iterable[Mapping[Any, Any]]) -> list[Any]:
    return list(dict.fromkeys(key for column in columns for key in column))


def _table(names: Sequence[str], columns: Sequence[Mapping[str, Any]], keys: Sequence[str] | None = None) -> str:
    def cell(value: Any) -> str:
        kind = "number" if isinstance(value, int | float) else "text"
        return f'<td class="{kind}">{"" if value is None else escape(str(value))}</td>'

    head = "".join(f"<th>{breakable(name)}</th>" for name in ("", *names)) if len(names) > 1 else ""
    rows = [
        f"<tr><th>{breakable(key)}</th>{''.join(cell(c.get(key)) for c in columns)}</tr>"
        for key in keys or _keys(columns)
    ]
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table></div>'


def _media(caption: str, path: Path) -> str:
    body = f"<p>See {escape(path.name)} in the run's {layout.MEDIA}/.</p>"
    if path.suffix == ".txt":
        body = f"<pre>{escape(path.read_text(encoding='utf-8', errors='replace')[:20_000])}</pre>"
    elif path.suffix != ".ply" and path.stat().st_size <= MAX_MEDIA_BYTES:
        source = f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}"
        body = f'<img alt="{escape(caption)}" src="{source}">'
    return f"<figure><figcaption>{escape(caption)}, step {int(path.stem[5:])}</figcaption>{body}</figure>"


def _figure(chart: Chart, variants: Sequence[Variant]) -> str:
    drawn = {
        number: variants[number] for number, curve in zip(chart.marks.variants, chart.curves, strict=True) if curve
    }
    legend = " ".join(f"<span>{line_sample(number)}{escape(variant.name)}</span>" for number, variant in drawn.items())
    below = f'<p class="legend">{legend}</p>' if len(variants) > 1 else ""
    return f"<figure>{charts.line_chart(*chart)}{below}</figure>"


def charts_of(variants: Sequence[Variant]) -> list[Chart]:
    """One for each metric that varies, the scores first. Metrics with the same curve share one."""
    runs = [run for variant in variants for run in variant.runs]
    order = ("val/", "test/", "train/loss", "train/", "")
    keys = sorted(
        _keys(run.curves for run in runs), key=lambda key: [key.startswith(start) for start in order].index(True)
    )
    alike: dict[str, list[str]] = {}
    for key in keys:
        curves = [run.curves.get(key, []) for run in runs]
        if any(len({f"{value:.9g}" for _, value in curve}) > 1 for curve in curves):
            # The groups' rates mostly differ by a factor.
            peak = max(value for curve in curves for _, value in curve) if key.startswith("train/lr") else 1
            shape = [[f"{step} {value / (peak or 1):.6g}" for step, value in curve] for curve in curves]
            alike.setdefault(repr(shape), []).append(key)
    phases = runs[0].phases if all(run.phases == runs[0].phases for run in runs) else {}
    resumes = sorted({step for run in runs for step in run.resumes})
    found, numbers = [], [number for number, variant in enumerate(variants) for _ in variant.runs]
    for key, *others in alike.values():
        title = " = ".join([key, *others])
        if others and key.startswith("train/lr"):
            title = f"{key}, and {counted(len(others), 'other')} in proportion"
        baselines = {f"{value:.6g}" for run in runs for _, value in run.curves.get(f"{key}_baseline", [])}
        marks = Marks(numbers, phases, resumes, float(baselines.pop()) if len(baselines) == 1 else None)
        found.append(Chart(title, [run.curves.get(key, []) for run in runs], marks))
    return found
