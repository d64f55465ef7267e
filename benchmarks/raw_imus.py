"""The error of a `motion` run's test clips from raw IMUs, beside that from ideal ones with the same noise."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import torch
import tyro

import accel_train
from accel_train.recipes.motion import Motion, measures
from accel_train.recipes.motion.calibration import calibrate
from accel_train.recipes.motion.clips import Clip
from accel_train.recipes.motion.prediction import predict
from accel_train.recipes.motion.sensors import to_readings

SIMULATION = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "recipes" / "raw_imus.py"))


def main(run: Path, /, data: Path) -> None:
    """`data` is the run's."""
    model, start = accel_train.load_model(run / "best.safetensors"), SIMULATION["PREAMBLE"]
    clips, skeleton = Motion(data=data).build_data().test["clean"].clips, model.skeleton
    sensors = dataclasses.replace(model.use.sensors, orientation_bias=0)
    for off_degrees in (0, 3, 6):
        chance, totals = np.random.default_rng(0), torch.zeros(2, 2, dtype=torch.float64)
        torch.manual_seed(0)
        for name, clip in clips:
            whole = SIMULATION["with_poses"](clip, skeleton, model.mean_pose, chance, off_degrees)
            ideal, raw = SIMULATION["ideal_and_raw"](whole, skeleton, sensors, chance)
            for total, measured in zip(totals, (ideal, calibrate(raw, skeleton, model.mean_pose, name)), strict=True):
                found = predict(model, to_readings(measured, skeleton, sensors), measured.R_world_pelvis)
                # Nothing tells which way the person faced, so the prediction is turned about the vertical.
                turn = (whole.rotations[:, 0] @ found.rotations[:, 0].mT).mean(0)
                angle = torch.atan2(turn[0, 2] - turn[2, 0], turn[0, 0] + turn[2, 2])
                heading = torch.tensor([[angle.cos(), 0, angle.sin()], [0, 1, 0], [-angle.sin(), 0, angle.cos()]])
                turned = Clip(heading @ found.rotations[start:], found.root[start:])
                total += measures.errors(turned, clip, skeleton)["position_cm"]
        ideal_cm, raw_cm = totals[:, 0] / totals[:, 1]
        print(f"poses off by {off_degrees}°: ideal {ideal_cm:.2f} cm, raw {raw_cm:.2f} cm")


if __name__ == "__main__":
    tyro.cli(main)
