"""`accel-train animate RUN RECORDING`"""

import os
from pathlib import Path

import torch
import tyro

from accel_train import UserError, load_model
from accel_train.recipes.motion.calibration import calibrate, holds_gravity, upright_axes
from accel_train.recipes.motion.model import Poser
from accel_train.recipes.motion.prediction import predict, write_prediction
from accel_train.recipes.motion.recording_files import read_recording
from accel_train.recipes.motion.sensors import to_readings


def animate(run: Path, recording: Path, /, out: Path | None = None, lying: bool = False) -> None:
    """Turn a recording of sensor readings into a BVH file, by a trained `motion` run.

    Args:
        run: A run folder or weights file.
        recording: A CSV file of raw IMUs, or like the run's example-recording.csv. Up to an hour and 256 MiB.
        out: The BVH file. None: beside the recording.
        lying: The person lies down throughout, and the recording's axes are right.
    """
    if os.path.lexists(out := out or recording.with_suffix(".bvh")):
        raise UserError(f"{out} exists. Choose another --out.")
    if not isinstance(model := load_model(run), Poser):
        raise UserError(f"{run} is not a run of the motion recipe.")
    measured = read_recording(recording, model.skeleton, model.use.sensors)
    if holds_gravity(measured, model.skeleton):
        measured = calibrate(measured, model.skeleton, model.mean_pose, recording)
    rise = measured.R_world_pelvis @ upright_axes(model.skeleton, model.mean_pose)[:, 1]
    if (rise @ torch.tensor(model.skeleton.up)).max() < 0.5 and not lying:
        axis = "xyz"[int(torch.tensor(model.skeleton.up).abs().argmax())]
        raise UserError(
            f"The pelvis in {recording} is never upright. Give rotations in the axes of the training clips, where "
            f"{axis} is up, or give raw readings with gravity. If the person does lie down throughout, add --lying."
        )
    clip = predict(model, to_readings(measured, model.skeleton, model.use.sensors), measured.R_world_pelvis)
    try:
        write_prediction(out, clip, model.skeleton)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    print(f"Wrote {out}: {len(clip.root):,} frames of {len(model.skeleton.names)} joints.")


def main(arguments: list[str]) -> None:
    tyro.cli(animate, args=arguments, prog="accel-train animate")
