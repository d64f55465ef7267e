"""Stick figures, and the plot of translation error."""

from collections.abc import Mapping

import matplotlib.figure
import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch

from accel_train import Figure, Video
from accel_train.recipes.motion.clips import Clip
from accel_train.recipes.motion.measures import METERS_TRAVELLED
from accel_train.recipes.motion.skeleton import Skeleton

SIZE, MOST_FRAMES = 200, 180


def stick_figures(found: Clip, truth: Clip, skeleton: Skeleton) -> Video:
    """Every second frame, with the roots held still."""
    up = torch.tensor(skeleton.up)
    across = (up.roll(1) + up.roll(2)) / 2**0.5
    bodies = [
        skeleton.positions(clip.rotations[:MOST_FRAMES:2]) * SIZE / 1.4 / skeleton.height for clip in (found, truth)
    ]
    frames = []
    for poses in zip(*bodies, strict=True):
        image = PIL.Image.new("RGB", (2 * SIZE, SIZE), "white")
        pen = PIL.ImageDraw.Draw(image)
        for panel, (pose, label, color) in enumerate(
            zip(poses, ("prediction", "truth"), ("#2563eb", "#444444"), strict=True)
        ):
            points = torch.stack([(panel + 0.5) * SIZE + pose @ across, 0.5 * SIZE - pose @ up], dim=1).tolist()
            pen.text((panel * SIZE + 6, 4), label, fill=color)
            for joint, parent in list(enumerate(skeleton.parents))[1:]:
                pen.line([*points[parent], *points[joint]], fill=color, width=3)
        frames.append(torch.from_numpy(np.array(image)).permute(2, 0, 1))
    return Video(torch.stack(frames))


def translation_plot(sets: Mapping[str, Mapping[str, float]]) -> Figure:
    figure = matplotlib.figure.Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, figures in sets.items():
        reached = [meters for meters in METERS_TRAVELLED if f"translation_cm_{meters}m" in figures]
        axes.plot(reached, [figures[f"translation_cm_{meters}m"] for meters in reached], "o-", label=name)
    axes.set(xlabel="distance travelled (m)", ylabel="translation error (cm)", xticks=METERS_TRAVELLED, ylim=(0, None))
    axes.legend()
    return Figure(figure)
