"""`accel-train report RUN [RUN ...]`"""

import os
from collections.abc import Sequence
from pathlib import Path

import tyro

from accel_train.base.errors import UserError, counted
from accel_train.reporting.charts import write_pdf
from accel_train.reporting.report import charts_of, is_report, report_of
from accel_train.reporting.results import write_rows
from accel_train.reporting.run_summary import RunSummary, is_run, read_run
from accel_train.reporting.tables import as_latex, as_rows
from accel_train.reporting.variants import Variant, as_text, find_variants
from accel_train.storage import layout, own_files

PAGES, OTHERS = (".html", ".htm"), (".csv", ".tex", ".pdf")


def report(runs: tuple[Path, ...], /, out: Path | None = None) -> None:
    """Write a page about a run, finished or not; or compare several, as a page, a table or curves for print.

    Args:
        runs: Run folders, or folders that hold them.
        out: By its suffix: a page (.html), a table of variants (.csv, .tex) or the curves (.pdf). None: report.html in
            the run's folder, or comparison.html here for several.
    """
    if not runs:
        raise UserError("Name one run folder or more: accel-train report runs/a runs/b")
    out = out or (runs[0] / layout.REPORT if len(runs) == 1 and is_run(runs[0]) else Path("comparison.html"))
    suffix = out.suffix.lower()
    if out.is_dir() or suffix not in (*PAGES, *OTHERS):
        raise UserError(f"--out {out} must be the file's own path, ending in .html, .csv, .tex or .pdf.")
    if os.path.lexists(out) and suffix in OTHERS:  # it may have been edited since
        raise UserError(f"{out} exists. Remove it, or choose another --out.")
    if out.exists() and not is_report(out):
        raise UserError(f"{out} exists, and is no report. Choose another --out.")
    summaries, unread = _read_runs(runs)
    variants, apart = find_variants(summaries)
    left_out = [*unread, *(f"{variant.name} is left out, since {reason}." for variant, reason in apart)]
    if suffix in OTHERS and not variants:
        raise UserError(f"No run is finished, so there is nothing to compare. {' '.join(left_out)}")
    if suffix == ".pdf" and not charts_of(variants):
        raise UserError("No logged metric of these runs varies, so there is no curve to draw.")
    try:
        is_runs_own = out.name == layout.REPORT and is_run(out.parent)
        with own_files.replacing(out) if is_runs_own else own_files.creating(out, is_report) as partial:
            if suffix == ".csv":
                write_rows(partial, as_rows(variants))
            elif suffix == ".pdf":
                write_pdf(partial, charts_of(variants), [variant.name for variant in variants])
            else:
                text = as_latex(variants, left_out) if suffix == ".tex" else report_of(summaries, unread)
                partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    if len(summaries) + len(unread) > 1:
        print(*map(_describe, variants), *left_out, sep="\n")
    print(f"Wrote {out}")


def _read_runs(named: Sequence[Path]) -> tuple[list[RunSummary], list[str]]:
    """Each under its folder's name, or its path where names repeat. And why any other could not be read."""
    folders: dict[Path, Path] = {}
    for top in named:
        if not (found := _runs_in(top)):
            raise UserError(f"{top} is not a run folder, and holds none. Name the folder that --out was.")
        folders |= {folder.resolve(): folder for folder in found}
    names, common = [path.name for path in folders], os.path.commonpath([path.parent for path in folders])
    summaries, unread = [], []
    for path, folder in folders.items():
        name = path.name if len(set(names)) == len(names) else os.path.relpath(path, common)
        try:
            summaries.append(read_run(folder, name))
        except UserError as error:
            if folder in named:
                raise
            unread.append(f"{name} is left out: {str(error).replace(str(folder), name)}")
    if not summaries:
        raise UserError(" ".join(unread))
    return summaries, unread


def _runs_in(top: Path) -> list[Path]:
    found, seen = [], set()
    for parent, folders, files in os.walk(top, followlinks=True):
        is_new, has_record = os.path.realpath(parent) not in seen, layout.RECORD in files
        seen.add(os.path.realpath(parent))
        if is_new and has_record:
            found.append(Path(parent))
        folders[:] = sorted(set(folders) - {layout.SET_ASIDE}) if is_new and not has_record else []
    return found


def _describe(variant: Variant) -> str:
    lines = [f"{variant.name}: {counted(len(variant.runs), 'seed')} ({', '.join(run.name for run in variant.runs)})"]
    for metric, (weights, spread) in reversed(variant.headline().items()):
        lines.append(f"  {metric}  {' ± '.join(filter(None, as_text(spread)))}  ({weights})")
    return "\n".join(lines)


def main(arguments: list[str]) -> None:
    tyro.cli(report, args=arguments, prog="accel-train report")
