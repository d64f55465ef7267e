"""The final metrics: `results.json`, `results.csv` and the closing words."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from accel_train.base.files import strict_json
from accel_train.reporting.console import format_metrics
from accel_train.reporting.report import report_of
from accel_train.storage import layout, own_files


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], folder: Path) -> None:
    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if is_formula else cell  # or a spreadsheet would run it

    with own_files.replacing(path, folder) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text, header))
        writer.writerows(map(as_text, row) for row in rows)


def write_results(folder: Path, results: dict[str, Any], sets: Iterable[str], with_report: bool = True) -> None:
    """`sets` are the prefixes of the evaluation sets, since a metric's own name may hold a slash too."""
    results = strict_json(results)
    table: dict[str, dict[str, Any]] = {name: {} for name in sets}
    for key, value in results.items():
        if owners := [name for name in (*table, "val") if key.startswith(f"{name}/")]:
            owner = max(owners, key=len)
            table.setdefault(owner, {})[key.removeprefix(f"{owner}/")] = value
    metrics = list(dict.fromkeys(metric for row in table.values() for metric in row))
    test_step = results.get("best_step", results["step"])
    rows = [
        [name, test_step if name.startswith("test") else results["step"], *map(row.get, metrics)]
        for name, row in table.items()
    ]
    write_csv(folder / layout.RESULTS_TABLE, ["set", "step", *metrics], rows, folder)
    own_files.write_json(folder / layout.RESULTS, results)
    if with_report:
        own_files.write_text(folder / layout.REPORT, report_of([folder])[0])


def closing_summary(folder: Path, results: Mapping[str, Any]) -> str:
    scores = {name: value for name, value in results.items() if name.startswith(("val/", "test/"))}
    places = {
        "weights": folder / layout.MODEL,
        "best": folder / layout.BEST_MODEL,
        "results": folder / layout.RESULTS,
        "report": folder / layout.REPORT,
        "pictures": folder / layout.MEDIA,
    }
    lines = [f"  {what:10} {path}" for what, path in places.items() if path.exists()]
    if (folder / layout.TENSORBOARD).exists():
        lines.append(f"  {'curves':10} tensorboard --logdir {folder / 'tensorboard'}")
    shown = format_metrics(scores or {"train/loss": results.get("train/loss")})
    return "\n".join([f"Finished at step {results['step']}: {shown}", *lines])
