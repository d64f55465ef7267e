"""PSNR against training time, of the `radiance` recipe and a plain MLP NeRF on the same scene."""

import json
import tempfile
from pathlib import Path

import tyro
from matplotlib.figure import Figure
from plain_nerf import PlainNerf

import accel_train
from accel_train.recipes.radiance import Radiance

MARKS = (0.03, 0.06, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8)  # shares of the run


def curve(task: accel_train.Task, minutes: float) -> tuple[list[float], list[float], float]:
    """Seconds of training, `val/psnr` at those times, and the final `test/psnr`."""
    with tempfile.TemporaryDirectory() as folder:
        out, waiting, seconds = Path(folder) / "run", list(MARKS), []
        config = accel_train.configure(task, out=out, minutes=minutes, eval={"every": None}, log={"level": "warning"})
        for step in accel_train.run(task, config):
            if waiting and step.progress.fraction >= waiting[0]:
                waiting.pop(0)
                seconds.append(60 * minutes * step.progress.fraction)
                step.request_evaluation()
        records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        test = json.loads((out / "results.json").read_text()).get("test/psnr", float("nan"))
    return [*seconds, 60 * minutes], [record["val/psnr"] for record in records if "val/psnr" in record], test


def plot(data: Path, downscale: float = 2, minutes: float = 5, picture: Path = Path("radiance-curve.png")) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    tasks = {"radiance": Radiance(data, downscale, turntable_frames=0), "plain MLP NeRF": PlainNerf(data, downscale)}
    for name, task in tasks.items():
        seconds, values, test = curve(task, minutes)
        points = ", ".join(f"{value:.1f} at {time:.0f} s" for time, value in zip(seconds, values, strict=True))
        print(f"{name}: val/psnr {points}; test/psnr {test:.2f}", flush=True)
        axes.plot(seconds, values, marker="o", label=name)
    axes.set(xlabel="seconds of training", ylabel="PSNR of held-out views (dB)", title=data.name, xlim=0)
    axes.grid(alpha=0.3), axes.legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    tyro.cli(plot)
