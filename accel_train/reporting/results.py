"""The final metrics: `results.json`, `results.csv` and the closing words."""

import csv
import itertools
import logging
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from accel_train.base.errors import counted
from accel_train.base.files import strict_json
from accel_train.reporting.console import format_metrics
from accel_train.reporting.report import report_of
from accel_train.reporting.run_summary import read_run
from accel_train.storage import layout, own_files
from accel_train.storage.run_folder import read_record

log = logging.getLogger(__name__)

MOST_RATES, MOST_EXPORTS = 8, 4


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], folder: Path) -> None:
    """As a file of the run in `folder`."""
    with own_files.replacing(path, folder) as partial:
        write_rows(partial, itertools.chain([header], rows))


def write_rows(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if is_formula else cell  # or a spreadsheet would run it

    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows(map(as_text, row) for row in rows)


def without_many_rates(results: dict[str, Any]) -> dict[str, Any]:
    """The largest stands for the rates of many groups. metrics.jsonl has them all."""
    rates = {name: value for name, value in results.items() if name.startswith("train/lr/")}
    if len(rates) <= MOST_RATES:
        return results
    return {name: value for name, value in results.items() if name not in rates} | {"train/lr": max(rates.values())}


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
    if not with_report:
        return
    try:
        page = report_of([read_run(folder, folder.resolve().name)])
    except Exception as error:  # a page is not worth the run
        log.warning(f"The weights and results are whole, but there is no {layout.REPORT}: {error!r}", exc_info=True)
    else:
        own_files.write_text(folder / layout.REPORT, page)


def closing_summary(folder: Path, results: Mapping[str, Any]) -> str:
    scores = {name: value for name, value in results.items() if name.startswith(("val/", "test/"))}
    places = {
        "weights": folder / layout.MODEL,
        "best": folder / layout.BEST_MODEL,
        "results": folder / layout.RESULTS,
        "report": folder / layout.REPORT,
        "pictures": folder / layout.MEDIA,
        "samples": folder / layout.SAMPLES,
    }
    lines = [f"  {what:10} {path}" for what, path in places.items() if path.exists()]
    lines += [f"  {'export':10} {folder / name}" for name in read_record(folder).get("exports", [])[:MOST_EXPORTS]]
    if (folder / layout.TENSORBOARD).exists():
        lines.append(f"  {'curves':10} tensorboard --logdir {shlex.quote(str(folder / layout.TENSORBOARD))}")
    shown = format_metrics(scores or {"train/loss": results.get("train/loss")})
    if skipped := results.get("train/skipped_steps"):
        shown += f"  ({counted(int(skipped), 'step')} skipped as not finite)"
    return "\n".join([f"Finished at step {results['step']}: {shown}", *lines])
