"""The mean and spread of results over runs that differ in their seed alone."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accel_train.base.name_globs import matches
from accel_train.config.schema import Config
from accel_train.config.traits import FREE, ONE_OFF, with_trait


@dataclass(frozen=True)
class SeedGroup:
    """Finished runs with the same settings and different seeds."""

    names: list[str]
    spread: dict[str, tuple[float, float]]
    """For each metric that all of them have: its mean, and the sample standard deviation."""


def group_by_settings(runs: Sequence[tuple[str, Mapping[str, Any], Mapping[str, Any]]]) -> list[SeedGroup]:
    """From (name, flat settings, results) of finished runs. A seed that was run twice counts once."""
    # --init-from is free on a resume only: it decides where a run starts.
    ignored = [path for path in ("seed", *with_trait(Config, FREE, ONE_OFF)) if path != "init_from"]
    groups: dict[str, dict[int, tuple[str, Mapping[str, Any]]]] = {}
    for name, settings, results in runs:
        decisive = {key: value for key, value in settings.items() if not any(matches(key, path) for path in ignored)}
        by_seed = groups.setdefault(json.dumps(decisive, sort_keys=True, default=str), {})
        by_seed.setdefault(settings.get("seed", 0), (name, results))
    return [_summarize(list(by_seed.values())) for by_seed in groups.values() if len(by_seed) > 1]


def _summarize(runs: list[tuple[str, Mapping[str, Any]]]) -> SeedGroup:
    spread = {}
    for key in runs[0][1]:
        values: list[Any] = [results.get(key) for _, results in runs]
        is_score = key.startswith(("val/", "test/")) or key == "train/loss"
        if is_score and all(isinstance(value, int | float) for value in values):
            spread[key] = statistics.fmean(values), statistics.stdev(values)
    return SeedGroup([name for name, _ in runs], spread)
