"""Plot the validation PSNR of run folders against their training time.

python benchmarks/psnr_curves.py runs/splat runs/radiance
"""

from pathlib import Path

import tyro
from matplotlib.figure import Figure

from accel_train.reporting.history import read_records


def plot(runs: tuple[Path, ...], /, picture: Path = Path("psnr-curves.png")) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        seconds, points = 0.0, []
        for record in read_records(run / "metrics.jsonl"):
            seconds = record.get("perf/seconds", seconds)
            if "val/psnr" in record:
                points.append((seconds, record["val/psnr"]))
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=run.name)
    axes.set(xlabel="seconds of training", ylabel="PSNR of held-out views (dB)", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    tyro.cli(plot)
