"""Line charts, drawn by matplotlib: as SVG for a page that needs no script, and as a PDF for print."""

import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

COLORS = ("#2f6fed", "#ea580c", "#059669", "#a855f7", "#dc2626", "#0891b2", "#a16207", "#db2777")
DASHES = ("solid", "dashed", "dotted", "dashdot")
GREY = "#888888"
MAX_POINTS, MOST_DOTS = 400, 30
LARGEST = 1e100
"""An axis cannot span much more. Values beyond count as not finite, and those within its inverse as 0."""

Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class Marks:
    variants: Sequence[int] = ()
    """The number of each curve's variant. Empty: each is its own."""
    phases: Mapping[int, str] = field(default_factory=dict)
    resumes: Sequence[int] = ()
    baseline: float | None = None


class Chart(NamedTuple):
    title: str
    curves: Sequence[Curve]
    """One per run."""
    marks: Marks


def color_of(number: int) -> str:
    return COLORS[number % len(COLORS)]


def dashes_of(number: int) -> Any:
    return DASHES[number // len(COLORS) % len(DASHES)]


def thinned(curve: Curve, most: int = MAX_POINTS) -> Curve:
    """Each stretch of steps keeps its lowest and highest point and a NaN, so that no spike is lost."""
    if len(curve) <= most:
        return list(curve)
    steps = [step for step, _ in curve]
    width, kept = (max(steps) - min(steps) + 1) / (most // 2), {0, len(curve) - 1}
    for _, stretch in itertools.groupby(sorted(range(len(curve)), key=steps.__getitem__), lambda n: steps[n] // width):
        numbers = list(stretch)
        failed = [number for number in numbers if math.isnan(curve[number][1])]
        by_value = sorted(set(numbers).difference(failed), key=lambda number: curve[number][1])
        kept.update(failed[:1], by_value[:1], by_value[-1:])
    return [curve[number] for number in sorted(kept)]


@contextmanager
def _own_style() -> Iterator[None]:
    """Whatever the user's program has set, and with a $ in a name as it is."""
    import matplotlib

    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {"svg.fonttype": "none", "pdf.fonttype": 42, "text.parse_math": False, "font.size": 8}
        )
        yield


def _as_arrays(curve: Curve) -> tuple[Any, Any]:
    steps, values = np.array(curve, dtype=float).reshape(-1, 2).T
    return steps, np.where(np.abs(values) > LARGEST, np.nan, np.where(np.abs(values) < 1 / LARGEST, 0, values))


def _draw_variant(axes: Any, curves: Sequence[Curve], number: int) -> None:
    """Runs with the same steps give a mean and a band of one deviation. Others get a line each."""
    style = {"color": color_of(number), "linestyle": dashes_of(number), "linewidth": 1.3, "markersize": 2.5}
    curves = [curve for curve in curves if curve]
    if len(curves) > 1 and len({tuple(step for step, _ in curve) for curve in curves}) == 1:
        values = np.stack([_as_arrays(curve)[1] for curve in curves])
        means, deviations, steps = values.mean(0), values.std(0, ddof=1), _as_arrays(curves[0])[0]
        # The band ends at the runs' own extremes, or on a log scale it could reach below 0.
        low, high = np.maximum(means - deviations, values.min(0)), np.minimum(means + deviations, values.max(0))
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.18, linewidth=0)
        curves = [list(zip(steps, means, strict=True))]
    for curve in curves:
        steps, values = _as_arrays(thinned(curve))
        axes.plot(steps, values, marker="o" if len(steps) <= MOST_DOTS else None, **style)
        if np.isnan(values).any():
            failed = steps[np.isnan(values)]
            along_top = axes.get_xaxis_transform()
            axes.plot(failed, np.ones_like(failed), "x", color=style["color"], transform=along_top, clip_on=False)


def _draw(axes: Any, chart: Chart) -> list[str]:
    """Returns what the caption must explain."""
    from matplotlib import ticker

    marks, variants = chart.marks, chart.marks.variants or range(len(chart.curves))
    for number in sorted(set(variants)):
        _draw_variant(axes, [curve for curve, own in zip(chart.curves, variants, strict=True) if own == number], number)
    steps, values = _as_arrays([point for curve in chart.curves for point in curve])
    finite, notes = values[np.isfinite(values)], []
    is_wide = len(finite) > 0 and 0 < 30 * finite.min() <= finite.max()
    if is_wide and "/lr" not in chart.title and "perf/" not in chart.title:
        axes.set_yscale("log")
        is_short = finite.max() < 1000 * finite.min()
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if is_short else (1,), numticks=8))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.minorticks_off()
        notes.append("log scale")
    else:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3))
        axes.yaxis.set_major_formatter(
            lambda value, _: f"{value:,.10g}" if 1e-4 <= abs(value) < 1e7 else f"{value:.6g}"
        )
    if len(finite) < len(values):
        notes.append("× not finite")
    if marks.baseline is not None and math.isfinite(marks.baseline):
        low, high = axes.get_ylim()
        if low - (high - low) < marks.baseline < high + (high - low):
            axes.axhline(marks.baseline, color=GREY, linewidth=0.9, linestyle="dashed")
        notes.append(f"baseline {marks.baseline:.4g}")
    for step, name in marks.phases.items():
        axes.axvline(step, color=GREY, linewidth=0.8)
        axes.text(step, 1.02, name[:16], transform=axes.get_xaxis_transform())
    if marks.resumes:
        axes.vlines(marks.resumes, 0, 1, GREY, "dotted", transform=axes.get_xaxis_transform(), linewidth=1)
        notes.append("dotted: resumed")
    axes.set_xlim(0, 1.03 * max(1, steps.max()))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}")
    axes.set_xlabel("step", labelpad=1)
    axes.tick_params(length=0)
    axes.grid(axis="y", color=GREY, alpha=0.25, linewidth=0.6)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    return notes


def line_chart(title: str, curves: Sequence[Curve], marks: Marks | None = None) -> str:
    """A caption, and an SVG whose text takes the page's font and colour."""
    from matplotlib.figure import Figure

    with _own_style():
        figure, file = Figure(figsize=(3.7, 2.15)), io.StringIO()
        notes = _draw(figure.add_axes((0.165, 0.16, 0.8, 0.76)), Chart(title, curves, marks or Marks()))
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = re.sub(r"(?s).*?<svg[^>]*(viewBox=\"[^\"]*\")[^>]*>", r'<svg \1 role="img">', file.getvalue(), count=1)
    svg = re.sub(r"(?s)<defs>\s*<style.*?</defs>", "", svg, count=1)
    svg = re.sub(r'<text style="[^"]*text-anchor: (\w+)[^"]*"([^>]*)>', r'<text\2 text-anchor="\1">', svg)
    svg = svg.replace('role="img"', f'role="img" aria-label="{escape(title)}"', 1)
    return f"<figcaption>{escape(title)} <small>{escape('; '.join(notes))}</small></figcaption>{svg}"


def write_pdf(path: Path, charts: Sequence[Chart], names: Sequence[str]) -> None:
    """A page per chart, as wide as a paper's column."""
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    with _own_style(), PdfPages(path, metadata={"Creator": "accel-train", "CreationDate": None}) as pages:
        for chart in charts:
            axes = Figure(figsize=(3.4, 2.2)).add_subplot()
            notes = _draw(axes, chart._replace(marks=replace(chart.marks, resumes=())))
            axes.set_ylabel(chart.title)
            axes.set_title("; ".join(notes), loc="right", fontsize=7, color=GREY)
            if len(names) > 1:
                lines = [Line2D([], [], color=color_of(n), linestyle=dashes_of(n)) for n in range(len(names))]
                axes.legend(lines, names, frameon=False, loc="upper left", bbox_to_anchor=(0, -0.17))
            pages.savefig(axes.figure, bbox_inches="tight")
