"""`accel-train report RUN [RUN ...]`"""

from pathlib import Path

import tyro

from accel_train.base.errors import UserError
from accel_train.reporting.report import is_report, report_of
from accel_train.storage import layout, own_files
from accel_train.storage.run_folder import read_record


def report(runs: tuple[Path, ...], /, out: Path | None = None) -> None:
    """Write one self-contained page about a run, finished or not, or about several side by side.

    Args:
        runs: Run folders.
        out: The page. None: report.html in the run's folder, or comparison.html here for several.
    """
    if not runs:
        raise UserError("Name one run folder or more: accel-train report runs/a runs/b")
    out = out or (runs[0] / layout.REPORT if len(runs) == 1 else Path("comparison.html"))
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} must be the page's own path, ending in .html.")
    if out.exists() and not is_report(out):
        raise UserError(f"{out} exists, and is no report. Choose another --out.")
    page, groups = report_of(runs)
    try:
        is_runs_own = out.name == layout.REPORT and read_record(out.parent)
        with own_files.replacing(out) if is_runs_own else own_files.creating(out, is_report) as partial:
            partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    for group in groups:
        print(f"Mean ± standard deviation over {len(group.names)} seeds ({', '.join(group.names)}):")
        for name, (mean, deviation) in group.spread.items():
            print(f"  {name}  {mean:.5g} ± {deviation:.2g}")
    print(f"Wrote {out}")


def main(arguments: list[str]) -> None:
    tyro.cli(report, args=arguments, prog="accel-train report")
