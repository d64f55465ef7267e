"""`accel-train report RUN [RUN ...]`"""

from pathlib import Path

import tyro

from accel_train.base.errors import UserError
from accel_train.reporting.report import write_report
from accel_train.storage import layout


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
    for group in write_report(runs, out):
        print(f"Mean ± standard deviation over {len(group.names)} seeds ({', '.join(group.names)}):")
        for name, (mean, deviation) in group.spread.items():
            print(f"  {name}  {mean:.5g} ± {deviation:.2g}")
    print(f"Wrote {out}")


def main(arguments: list[str]) -> None:
    tyro.cli(report, args=arguments, prog="accel-train report")
