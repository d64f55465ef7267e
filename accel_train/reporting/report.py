"""One self-contained page about a run, or about several side by side."""

import base64
import json
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from accel_train.base.errors import UserError
from accel_train.config.conversion import flatten
from accel_train.config.layers import read_config_file
from accel_train.config.privacy import for_sharing, hide, without_private_paths
from accel_train.reporting.charts import color_of, line_chart, thinned
from accel_train.reporting.history import read_records
from accel_train.reporting.overview import without_secrets
from accel_train.reporting.seeds import SeedGroup, group_by_settings
from accel_train.storage import layout
from accel_train.storage.records import RunRecord
from accel_train.storage.run_folder import read_record

MAX_MEDIA_BYTES = 8 * 2**20
KEPT_POINTS = 1600
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
HEAD = (
    '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
)
"""How every report begins, those of earlier releases too."""
STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1180px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; overflow-wrap: anywhere; } h2 { font-size: 1.15em; margin-top: 1.8em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em 1.4em .25em 0; border-bottom: 1px solid var(--line); text-align: left; }
td { overflow-wrap: anywhere; } summary { cursor: pointer; margin: 1em 0; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1em; }
.media { display: flex; flex-wrap: wrap; gap: 1em; } .media figure { max-width: 100%; }
figure { margin: 0; } figcaption { font-size: .9em; margin-bottom: .2em; overflow-wrap: anywhere; }
img { max-width: 100%; min-width: 128px; } pre { white-space: pre-wrap; border: 1px solid var(--line); padding: .6em; }
svg text { font-size: 10px; fill: currentColor; opacity: .7; } .grid { stroke: var(--line); }
polyline { fill: none; stroke-width: 1.5; stroke-linejoin: round; }
"""


@dataclass(frozen=True)
class RunSummary:
    name: str
    curves: dict[str, list[tuple[float, float]]]
    results: dict[str, Any]
    settings: dict[str, Any]
    record: RunRecord
    media: dict[str, Path]


def read_run(folder: Path, name: str) -> RunSummary:
    record = read_record(folder)
    if not record or not (folder / layout.CONFIG).exists():
        raise UserError(f"{folder} is not a run folder. Name the folder that --out was.")
    curves: dict[str, list[tuple[float, float]]] = {}
    try:
        for row in read_records(folder / layout.HISTORY) if (folder / layout.HISTORY).exists() else ():
            for key, value in row.items():
                if key != "step" and isinstance(value, int | float):
                    curves.setdefault(key, []).append((row["step"], value))
                    if len(curves[key]) > 8 * KEPT_POINTS:
                        curves[key] = thinned(curves[key], KEPT_POINTS)
        results = {"step": "unfinished"} | {key: curve[-1][1] for key, curve in curves.items()}
        if (folder / layout.RESULTS).exists():
            results = json.loads((folder / layout.RESULTS).read_bytes())
    except (ValueError, KeyError, AttributeError) as error:
        raise UserError(f"metrics.jsonl or results.json in {folder} is not as the run wrote it ({error}).") from None
    files = sorted(path for path in (folder / layout.MEDIA).rglob("step-*") if layout.MEDIA_FILE.fullmatch(path.name))
    files.sort(key=lambda path: len(path.stem))  # a step may have more than eight digits
    latest = {path.parent.relative_to(folder / layout.MEDIA).as_posix(): path for path in files}
    settings = hide(read_config_file(folder / layout.CONFIG), "", {})  # an older run may have hidden less
    return RunSummary(name, curves, results, settings, record, latest)


def _cell(value: Any) -> str:
    return escape(f"{value:.5g}" if isinstance(value, float) else "" if value is None else str(value))


def _table(runs: Sequence[RunSummary], columns: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> str:
    names = "".join(f'<th style="color:{color_of(i)}">{escape(run.name)}</th>' for i, run in enumerate(runs))
    rows = [
        f"<tr><th>{escape(key)}</th>{''.join(f'<td>{_cell(c.get(key))}</td>' for c in columns)}</tr>" for key in keys
    ]
    return f"<table>{f'<tr><th></th>{names}</tr>' if len(runs) > 1 else ''}{''.join(rows)}</table>"


def _keys(columns: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for column in columns for key in column))


def _media(caption: str, path: Path) -> str:
    body = f"<p>See {escape(path.name)} in the run's {layout.MEDIA}/.</p>"
    if path.suffix == ".txt":
        body = f"<pre>{escape(path.read_text(encoding='utf-8', errors='replace')[:20_000])}</pre>"
    elif path.suffix != ".ply" and path.stat().st_size <= MAX_MEDIA_BYTES:
        source = f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}"
        body = f'<img alt="{escape(caption)}" src="{source}">'
    return f"<figure><figcaption>{escape(caption)}, step {int(path.stem[5:])}</figcaption>{body}</figure>"


def _varies(curve: Sequence[tuple[float, float]]) -> bool:
    return not all(math.isclose(value, curve[0][1], rel_tol=1e-9) for _, value in curve)


def _facts(run: RunSummary) -> dict[str, Any]:
    launches = run.record.get("launches", [])
    notices = {f"notice {n}": f"step {x['step']}: {x['text']}" for n, x in enumerate(run.record.get("notices", []), 1)}
    launch = flatten(launches[-1] if launches else {})
    launch.pop("working_folder", None)
    if "command" in launch:
        words = without_secrets(shlex.split(launch["command"]), [])
        launch["command"] = " ".join(map(without_private_paths, [Path(words[0]).name, *words[1:]] if words else []))
    return for_sharing(launch | {"launches": len(launches)} | notices)


def _over_seeds(group: SeedGroup) -> str:
    rows = "".join(
        f"<tr><th>{escape(key)}</th><td>{mean:.5g}</td><td>{deviation:.2g}</td></tr>"
        for key, (mean, deviation) in group.spread.items()
    )
    head = "<tr><th></th><th>mean</th><th>standard deviation</th></tr>"
    return f"<h2>Over {len(group.names)} seeds</h2><p>{escape(', '.join(group.names))}</p><table>{head}{rows}</table>"


def is_report(path: Path) -> bool:
    """Whether this page is one of ours, which a newer one may replace."""
    with path.open("rb") as file:
        return file.read(len(HEAD)) == HEAD.encode()


def report_of(folders: Sequence[Path]) -> tuple[str, list[SeedGroup]]:
    """The page, and the groups of runs that differ in their seed alone."""
    paths = [folder.resolve() for folder in folders]
    names, common = [path.name for path in paths], os.path.commonpath([path.parent for path in paths])
    names = [
        name if names.count(name) == 1 else os.path.relpath(path, common)
        for name, path in zip(names, paths, strict=True)
    ]
    runs = [read_run(folder, name) for folder, name in zip(folders, names, strict=True)]
    results, facts = [run.results for run in runs], [_facts(run) for run in runs]
    whole, settings = [flatten(run.settings) for run in runs], [flatten(for_sharing(run.settings)) for run in runs]
    scores = [
        key for key in _keys(results) if not key.startswith(("train/", "perf/", "gradients/")) or key == "train/loss"
    ]
    curves = {key: [run.curves.get(key, []) for run in runs] for key in _keys([run.curves for run in runs])}
    charts = {key: line_chart(key, own) for key, own in curves.items() if any(map(_varies, own))}
    order = sorted(
        charts, key=lambda key: (key != "train/loss", not key.startswith("val/"), not key.startswith("test/"))
    )
    timings = [key for key in order if key.startswith("perf/")]
    pictures = [
        _media(f"{run.name}: {tag}" if len(runs) > 1 else tag, run.media[tag])
        for tag in _keys([run.media for run in runs])
        for run in runs
        if tag in run.media
    ]
    differing = [
        key
        for key in _keys(settings)
        if any(own.get(key) != side[0].get(key) for side in (whole, settings) for own in side)
    ]
    groups = group_by_settings(
        [(r.name, flatten(r.settings), r.results) for r in runs if r.results.get("step") != "unfinished"]
    )
    title = escape(" · ".join(run.name for run in runs))
    sections = [
        f"<h1>{title}</h1><h2>Results</h2>{_table(runs, results, scores)}",
        *map(_over_seeds, groups),
        f'<h2>Latest pictures</h2><div class="media">{"".join(pictures)}</div>' if pictures else "",
        f"<h2>Settings that differ</h2>{_table(runs, settings, differing)}" if differing else "",
        f'<h2>Curves</h2><div class="charts">{"".join(charts[key] for key in order if key not in timings)}</div>',
        "<details><summary>Speed and memory</summary>"
        f'<div class="charts">{"".join(charts[key] for key in timings)}</div></details>',
        f"<h2>Last launch</h2>{_table(runs, facts, _keys(facts))}",
        f"<details><summary>Every setting</summary>{_table(runs, settings, _keys(settings))}</details>",
    ]
    page = f"{HEAD}<title>{title}</title><style>{STYLE}</style></head><body>"
    return "\n".join([page, *sections, "</body></html>\n"]), groups
