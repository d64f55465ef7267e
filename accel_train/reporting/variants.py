"""Runs as the variants of an ablation: those that differ in their seed or fold alone are repeats of one."""

import json
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from accel_train.base.name_globs import matches
from accel_train.config.best_metric import Direction, direction_by_name
from accel_train.config.conversion import flag_name, flatten, to_plain
from accel_train.config.privacy import for_sharing, without_private_paths
from accel_train.config.schema import Config
from accel_train.config.traits import FREE, ONE_OFF, PICKS_BEST, with_trait
from accel_train.reporting.run_summary import RunSummary, Score

REPEATS = ("seed", "data.seed", "task.fold")
# --init-from is free on a resume only: it decides where a run starts.
IRRELEVANT = ("format_version", *(path for path in with_trait(Config, FREE, ONE_OFF) if path != "init_from"))


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation; None for one run."""
    steps: list[int]


@dataclass(frozen=True)
class Variant:
    name: str
    runs: list[RunSummary]
    settings: dict[str, Any]
    """Those that bear on the result, flat, and without what is private."""

    def spreads(self) -> dict[tuple[str, str], Spread]:
        """By metric and weights, for what all of its runs have."""
        each = [{(score.metric, score.weights): score for score in run.scores} for run in self.runs]
        return {key: _spread([own[key] for own in each]) for key in each[0] if all(key in own for own in each)}

    def headline(self) -> dict[str, tuple[str, Spread]]:
        """For each metric, the weights that count and their values: the best ones where those are tracked."""
        return {metric: (weights, spread) for (metric, weights), spread in reversed(self.spreads().items())}


def _spread(scores: Sequence[Score]) -> Spread:
    values, steps = [score.value for score in scores], sorted({score.step for score in scores})
    if len(values) == 1:
        return Spread(values[0], None, steps)
    if any(map(math.isnan, values)):
        return Spread(math.nan, math.nan, steps)
    return Spread(statistics.mean(values), statistics.stdev(values), steps)


def find_variants(runs: Sequence[RunSummary]) -> tuple[list[Variant], list[tuple[Variant, str]]]:
    """The variants, and each run that counts in none, with the reason."""
    groups: dict[str, dict[str, RunSummary]] = {}
    left_out, settings = [], dict(zip((run.name for run in runs), _decisive_settings(runs), strict=True))
    for run in runs:
        own = flatten(run.settings)
        seed = json.dumps([own.get(key) for key in REPEATS])
        if not run.is_finished:
            left_out.append((run, f"it is not finished, at step {run.step:,}"))
            continue
        first = groups.setdefault(json.dumps(settings[run.name], sort_keys=True), {}).setdefault(seed, run)
        if first is not run:
            left_out.append((run, f"it has the settings and the seed of {first.name}"))
    members = [list(group.values()) for group in groups.values()]
    apart = _keys_that_set_apart([settings[own[0].name] for own in members], runs)

    def variant(own: list[RunSummary], keys: Sequence[str]) -> Variant:
        shown = {_shared_key(key): _shared(key, value) for key, value in settings[own[0].name].items()}
        name = ", ".join(f"{key.removeprefix('task.')}={shown.get(key, 'unset')}" for key in map(_shared_key, keys))
        return Variant(name or (own[0].name if len(own) == 1 else shown["recipe"].rpartition(":")[2]), own, shown)

    variants = [variant(own, apart) for own in members]
    if len({each.name for each in variants}) < len(variants):  # they differ in what is private
        variants = [Variant(f"{v.name} ({v.runs[0].name})", v.runs, v.settings) for v in variants]
    return variants, [(variant([run], []), reason) for run, reason in left_out]


def _shared_key(key: str) -> str:
    """A dict's key may be a path."""
    start, dot, path = key.partition("./")
    return f"{start}.{without_private_paths(f'/{path}')}" if dot else key


def _shared(key: str, value: Any) -> Any:
    return for_sharing(value, is_of_task=key.startswith("task."))


def _decisive_settings(runs: Sequence[RunSummary]) -> list[dict[str, Any]]:
    """A run that is older than a setting gets its default."""
    defaults = flatten(to_plain(Config()))
    flat = [defaults | flatten(run.settings) | run.parts for run in runs]
    for key in {key for own in flat for key in own if key.startswith("task.")}:
        unchanged = [own[key] for run, own in zip(runs, flat, strict=True) if key in own and not _was_given(run, key)]
        for run, own in zip(runs, flat, strict=True):
            if unchanged and key.split(".")[1] not in run.settings.get("task", {}):
                own[key] = unchanged[0]
    for own in flat:
        own["recipe"] = str(own.get("recipe")).rpartition("/")[2]  # its folder may have moved
    ignored = [
        *IRRELEVANT,
        *REPEATS,
        *([] if any(own["eval.best"] for own in flat) else with_trait(Config, PICKS_BEST)),
    ]
    return [
        {key: value for key, value in own.items() if value != {} and not any(matches(key, path) for path in ignored)}
        for own in flat
    ]


def _was_given(run: RunSummary, key: str) -> bool:
    launch = (run.record.get("launches") or [{}])[-1]
    if key.startswith("task.") and "changed_fields" in launch:
        return key.split(".")[1] in launch["changed_fields"]
    command = re.sub(r"(?<=[-.])no-", "", launch.get("command", "").replace("_", "-"))
    return bool(re.search(rf"{re.escape(flag_name(key))}(?![\w-])", command))


def differing_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]


def _keys_that_set_apart(settings: Sequence[dict[str, Any]], runs: Sequence[RunSummary]) -> list[str]:
    """Those that were given, and as many others as it takes. The rest follow from them, as a task's defaults do."""

    def kinds(keys: list[str]) -> int:
        return len({json.dumps([own.get(key) for key in keys]) for own in settings})

    differing = differing_keys(settings)
    chosen = [key for key in differing if key == "recipe" or any(_was_given(run, key) for run in runs)]
    for key in differing:
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def direction_of(metric: str, run: RunSummary) -> Direction | None:
    """Which way is better, if that is known."""
    settings, name = flatten(run.settings), metric.rpartition("/")[2]
    if name.endswith(("_baseline", "_truth")):
        return None
    if settings.get("eval.best") in (metric, metric.removeprefix("val/")) and settings["eval.direction"] != "auto":
        return settings["eval.direction"]
    weight = settings.get(f"loss_weights.{name}", 1)
    is_term = f"train/{name}" in run.curves and f"{metric.rpartition('/')[0]}/loss" in run.curves
    if is_term and weight:
        return "min" if weight > 0 else "max"
    return direction_by_name(metric)


def best_of(metric: str, spreads: Sequence[Spread | None], variants: Sequence[Variant]) -> float | None:
    """The best mean, if there is another to beat."""
    means = {spread.mean for spread in spreads if spread and not math.isnan(spread.mean)}
    direction = next(filter(None, (direction_of(metric, variant.runs[0]) for variant in variants)), None)
    if direction is None or len(means) < 2:
        return None
    return min(means) if direction == "min" else max(means)


def as_text(spread: Spread) -> tuple[str, str | None]:
    """The mean and the deviation, with as many digits as that leaves meaningful."""
    mean, deviation = spread.mean, spread.deviation
    if math.isnan(mean):
        return "NaN", None
    if deviation and 1e-5 < deviation < 1e3 and abs(mean) < 1e6:
        decimals = max(0, 1 - math.floor(math.log10(deviation)))
        return f"{mean:.{decimals}f}", f"{deviation:.{decimals}f}"
    return f"{mean:.0f}" if 1e5 <= abs(mean) < 1e9 else f"{mean:.5g}", None if deviation is None else f"{deviation:.2g}"
