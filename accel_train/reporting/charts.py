"""Line charts as SVG, so that a report needs no script and no network."""

import itertools
import math
from collections.abc import Sequence
from html import escape

COLORS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 190, 54, 14, 10, 24
MAX_POINTS = 400

Curve = Sequence[tuple[float, float]]


def color_of(number: int) -> str:
    return COLORS[number % len(COLORS)]


def thinned(curve: Curve, most: int = MAX_POINTS) -> list[tuple[float, float]]:
    """Each stretch of steps keeps its lowest and its highest point, so that no spike is lost."""
    if len(curve) <= most:
        return list(curve)
    width = (max(curve)[0] - min(curve)[0] + 1) / (most // 2)
    stretches = [list(points) for _, points in itertools.groupby(sorted(curve), lambda point: point[0] // width)]
    extremes = (pick(part, key=lambda point: point[1]) for part in stretches for pick in (min, max))
    return [*sorted({curve[0], *extremes} - {curve[-1]}), curve[-1]]


def _ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    rough = max((high - low) / 4, least_gap)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def line_chart(title: str, curves: Sequence[Curve]) -> str:
    """One curve per run, in that run's colour. Values that span two decades or more get a log scale."""
    values = [value for curve in curves for _, value in curve]
    is_log = min(values) > 0 and max(values) >= 100 * min(values) and "/lr" not in title and "perf/" not in title
    warp = math.log10 if is_log else float
    low, high, last = warp(min(values)), warp(max(values)), max(1, *(step for c in curves for step, _ in c))
    margin = (high - low) * 0.05 if high - low > 1e-9 * abs(high) else abs(high) * 0.1 or 1.0
    low, high = low - margin, high + margin

    def x(step: float) -> str:
        return f"{LEFT + step / last * (WIDTH - LEFT - RIGHT):.1f}"

    def y(warped: float) -> str:
        return f"{HEIGHT - BOTTOM - (warped - low) / (high - low) * (HEIGHT - TOP - BOTTOM):.1f}"

    parts = []
    for tick in _ticks(low, high, least_gap=float(is_log)):
        parts.append(f'<path class="grid" d="M{LEFT} {y(tick)}H{WIDTH - RIGHT}"/>')
        parts.append(
            f'<text x="{LEFT - 6}" y="{y(tick)}" dy="3" text-anchor="end">{10**tick if is_log else tick:.4g}</text>'
        )
    for tick in _ticks(0, last, least_gap=1):
        parts.append(f'<text x="{x(tick)}" y="{HEIGHT - 8}" text-anchor="middle">{tick:,.0f}</text>')
    for number, curve in enumerate(curves):
        if curve:
            points = " ".join(f"{x(step)},{y(warp(value))}" for step, value in thinned(curve))
            step, value = curve[-1]
            parts.append(f'<polyline points="{points}" stroke="{color_of(number)}"/>')
            parts.append(
                f'<circle cx="{x(step)}" cy="{y(warp(value))}" r="3" fill="{color_of(number)}">'
                f"<title>{value:.6g} at step {step}</title></circle>"
            )
    chart = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{chart}</figure>"
