"""What a report knows of one run, read from its folder."""

import json
import math
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from accel_train.base.errors import UserError, counted
from accel_train.config.conversion import flatten
from accel_train.config.layers import read_config_file
from accel_train.config.privacy import for_sharing, hide, without_credentials, without_private_paths
from accel_train.reporting.charts import Curve, thinned
from accel_train.reporting.history import read_records
from accel_train.reporting.overview import without_secrets
from accel_train.storage import layout
from accel_train.storage.records import RunRecord
from accel_train.storage.run_folder import read_record
from accel_train.storage.weights import read_weights

KEPT_POINTS, MOST_WARNINGS = 1600, 8
LOGGED_WARNING = re.compile(r"\S+ \S+ WARNING (?!Notice|Skipped step)(.*)")


class Score(NamedTuple):
    metric: str
    value: float
    """NaN where it was not finite."""
    step: int
    weights: str
    """Like "last", "best" or "last EMA"; "training" for a mean over the steps since the record before."""


@dataclass(frozen=True)
class RunSummary:
    name: str
    settings: dict[str, Any]
    record: RunRecord
    is_finished: bool
    step: int
    scores: list[Score]
    curves: dict[str, Curve]
    phases: dict[int, str]
    """By the step after which each begins."""
    warnings: list[str]
    media: dict[str, Path]
    parts: dict[str, bool]
    """The `has_…` entries of its `Data.info`, by which a recipe's newer model differs under the same settings."""

    @property
    def resumes(self) -> list[int]:
        return sorted({launch["step"] for launch in self.record.get("launches", [])} - {0, *self.phases})

    @property
    def last_launch(self) -> dict[str, Any]:
        """Without what is private."""
        launches = self.record.get("launches", [])
        launch = flatten(launches[-1] if launches else {})
        for key in ("working_folder", "changed_fields"):
            launch.pop(key, None)
        if "command" in launch:
            words = without_secrets(shlex.split(launch["command"]), [])
            words = [Path(words[0]).name, *words[1:]] if words else []
            launch["command"] = shlex.join(map(without_private_paths, words))
        return for_sharing(launch | {"launches": len(launches)})


def is_run(folder: Path) -> bool:
    return bool(read_record(folder)) and (folder / layout.CONFIG).exists()


def read_run(folder: Path, name: str) -> RunSummary:
    if not is_run(folder):
        raise UserError(f"{folder} is not a run folder. Name the folder that --out was.")
    record, is_finished = read_record(folder), (folder / layout.RESULTS).exists()
    launches = record.get("launches", [])
    phase = launches[-1].get("phase") if launches else None
    own = folder / layout.PHASES / phase if phase and is_run(folder / layout.PHASES / phase) else folder
    try:
        results = json.loads((folder / layout.RESULTS).read_bytes()) if is_finished else {}
        best_step = results.get("best_step") if is_finished else _step_of(own / layout.BEST_MODEL)
        curves, phases, at_best = _read_history(folder / layout.HISTORY, best_step)
        step = results["step"] if is_finished else max((curve[-1][0] for curve in curves.values()), default=0)
    except (ValueError, KeyError, AttributeError) as error:
        raise UserError(f"metrics.jsonl or results.json in {folder} is not as the run wrote it ({error}).") from None
    latest = {key: (step, value) for key, value in _numbers(results).items()}
    latest = latest or {key: curve[-1] for key, curve in curves.items()}
    scores = _scores(latest, at_best, best_step, is_finished, flatten(read_config_file(own / layout.CONFIG)))

    files = sorted(path for path in (folder / layout.MEDIA).rglob("step-*") if layout.MEDIA_FILE.fullmatch(path.name))
    files.sort(key=lambda path: len(path.stem))  # a step may have more than eight digits
    media = {path.parent.relative_to(folder / layout.MEDIA).as_posix(): path for path in files}
    settings = hide(read_config_file(folder / layout.CONFIG), "", {})  # an older run may have hidden less
    warnings = [
        *_warnings_from_curves(curves),
        *(_for_sharing(text, folder, settings) for text in _stored_warnings(folder)),
    ]
    model = folder / layout.MODEL
    info = read_weights(model, with_tensors=False)[1].data_info if model.is_file() else {}
    parts = {key: True for key, value in info.items() if key.startswith("has_") and value is True}
    return RunSummary(name, settings, record, is_finished, int(step), scores, curves, phases, warnings, media, parts)


def _step_of(weights: Path) -> int | None:
    return read_weights(weights, with_tensors=False)[1].step if weights.is_file() else None


def _numbers(record: dict[str, Any]) -> dict[str, float]:
    """JSON has null for NaN and infinity."""
    values = {key: math.nan if value is None else value for key, value in record.items()}
    return {key: value for key, value in values.items() if isinstance(value, int | float) and key != "step"}


def _read_history(path: Path, best_step: int | None) -> tuple[dict[str, Curve], dict[int, str], dict[str, float]]:
    """The curves, where the phases begin, and what was logged at the best step."""
    if not path.exists():
        return {}, {}, {}
    curves: dict[str, Curve] = {}
    phases: dict[int, str] = {}
    at_best: dict[str, float] = {}
    phase, step = None, 0
    for record in read_records(path):
        if record.get("phase") != phase:
            phase = phases[step] = record.get("phase", "")
        step = record["step"]
        for key, value in _numbers(record).items():
            curves.setdefault(key, []).append((step, value))
            if len(curves[key]) > 8 * KEPT_POINTS:
                curves[key] = thinned(curves[key], KEPT_POINTS)
            if step == best_step:
                at_best.setdefault(key, value)  # the next phase may validate at this step too
    return curves, phases, at_best


def _scores(
    latest: dict[str, tuple[float, float]],
    at_best: dict[str, float],
    best_step: int | None,
    is_finished: bool,
    settings: dict[str, Any],
) -> list[Score]:
    def named(which: str, metric: str) -> str:
        is_raw = settings.get("eval.weights") == "raw" or "/raw/" in metric
        return f"{which} {'raw' if is_raw else 'EMA'}" if settings.get("ema_decay") else which

    best, last = [], []
    for metric, (logged, value) in latest.items():
        if metric.startswith(("train/", "perf/", "gradients/", "best_step")):
            continue
        if metric.startswith("test/") and best_step is not None:  # tests take the best weights of their time
            which, step = ("best", best_step) if is_finished else ("best until then", int(logged))
            best.append(Score(metric, value, step, named(which, settings.get("eval.best") or "")))
            continue
        if metric in at_best and best_step is not None:
            best.append(Score(metric, at_best[metric], best_step, named("best", metric)))
        if metric not in at_best or logged != best_step:
            last.append(Score(metric, value, int(logged), named("last", metric)))
    if "train/loss" in latest:
        last.append(Score("train/loss", latest["train/loss"][1], int(latest["train/loss"][0]), "training"))
    return best + last


def _warnings_from_curves(curves: dict[str, Curve]) -> list[str]:
    warnings, since = [], dict[float, list[str]]()
    for key, curve in curves.items():
        if key.startswith(("val/", "test/")) and math.isnan(curve[-1][1]):
            finite = max((step for step, value in curve if not math.isnan(value)), default=-1)
            since.setdefault(min((step for step, _ in curve if step > finite), default=finite), []).append(key)
    for step, keys in since.items():
        warnings.append(f"NaN or infinite since step {step:,}: {', '.join(keys)}.")
    if skipped := int(curves.get("train/skipped_steps", [(0, 0)])[-1][1]):
        warnings.append(f"{counted(skipped, 'step')} had a loss or gradient that was not finite, and changed nothing.")
    return warnings


def _stored_warnings(folder: Path) -> list[str]:
    records = map(read_record, [folder, *sorted(folder.glob(f"{layout.PHASES}/*"))])
    found = [f"Step {notice['step']:,}: {notice['text']}" for own in records for notice in own.get("notices", [])]
    if (log := folder / layout.LOGS / "process-0.log").is_file():
        with log.open(encoding="utf-8", errors="replace") as lines:
            logged = dict.fromkeys(match[1] for line in lines if (match := LOGGED_WARNING.match(line)))
        others = [text for text in logged if not any(text in notice for notice in found)]
        found += others[:MOST_WARNINGS]
        if len(others) > MOST_WARNINGS:
            found.append(f"{layout.LOGS}/{log.name} has {len(others) - MOST_WARNINGS:,} more.")
    return list(dict.fromkeys(found))


def _for_sharing(warning: str, folder: Path, settings: dict[str, Any]) -> str:
    """The run's own paths go first, since in a text nothing tells where one with spaces ends."""
    paths = [str(folder.resolve()), *(value for value in flatten(settings).values() if isinstance(value, str))]
    for path in sorted(filter(os.path.isabs, paths), key=len, reverse=True):
        warning = warning.replace(path, without_private_paths(path))
    return without_private_paths(f"- {without_credentials(warning)}")[2:]  # or one that begins with a path would be one
