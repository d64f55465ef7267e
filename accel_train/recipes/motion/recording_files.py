"""Recordings of the sensors as CSV files. docs/recipes/motion.md states the columns, axes and units."""

import csv
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.motion.clips import FPS, LEAST_FRAMES
from accel_train.recipes.motion.sensors import PAIRS, Measurements, Sensors
from accel_train.recipes.motion.skeleton import SENSORS, Skeleton
from accel_train.recipes.rotations import from_6d, from_quaternion, to_6d, to_quaternion
from accel_train.recipes.text_files import read_text

FORMAT = "# accel-train sensor recording, format 1"
MOST_MIB, MOST_SECONDS, LONGEST_GAP_SECONDS = 256, 3600, 1.0
MOST_COLUMNS = 1000
MOST_ACCELERATION = 900
"""In m/s². No worn sensor reads as much: it is a logger's mark for a failed reading, like -999."""
NO_READING = {"", "-", "--", "na", "n/a", "#n/a", "null", "none", "err", "error"}
TURNS = [[f"{sensor}_q{axis}" for axis in "wxyz"] for sensor in SENSORS]
ACCELERATIONS = [[f"{sensor}_a{axis}" for axis in "xyz"] for sensor in SENSORS]
DISTANCES = [f"{SENSORS[first]}_to_{SENSORS[second]}" for first, second in PAIRS.T.tolist()]


def write_recording(path: Path, measured: Measurements) -> None:
    times = torch.arange(len(measured.distances))[:, None] / FPS
    parts = [times, to_quaternion(measured.orientations), measured.accelerations, measured.distances]
    header = ["time", *(name for group in (*TURNS, *ACCELERATIONS) for name in group), *DISTANCES]
    rows = torch.cat([part.flatten(1) for part in parts], dim=1).numpy()
    np.savetxt(path, rows, fmt="%.7g", delimiter=",", header=f"{FORMAT}\n{','.join(header)}", comments="")


def read_recording(path: Path, skeleton: Skeleton, sensors: Sensors) -> Measurements:
    """At 30 frames a second. It passes over empty cells, and a logger's marks for a failed reading."""
    columns = _read_columns(path)
    times = _columns(path, columns, ["time"])[:, 0]
    if not (len(times) > 1 and (times.diff() > 0).all()):
        raise UserError(f"The time in {path} must be given in every row, and rise. Sort the rows, and remove repeats.")
    times = times - times[0]
    if not (LEAST_FRAMES - 1) / FPS <= times[-1] <= MOST_SECONDS or times.diff().median() >= LONGEST_GAP_SECONDS:
        raise UserError(f"{path} lasts {times[-1]:g} s. Give the time in seconds, and from 0.3 s to an hour of it.")
    frames = torch.arange(int(times[-1] * FPS + 0.01) + 1, dtype=torch.float64) / FPS

    def resampled(names: list[str], values: Tensor, holds: bool = False) -> Tensor:
        is_given = values.isfinite().all(1)
        known, values = times[is_given], values[is_given]
        if torch.cat([times[:1], known, times[-1:]]).diff().max() > LONGEST_GAP_SECONDS or not len(known):
            raise UserError(f"{path} has no {names[0]} for over a second. Cut the recording at that gap.")
        if holds:  # as the sensors that the model was trained with do
            return values[(torch.searchsorted(known, frames + 1e-3, right=True) - 1).clamp(min=0)].float()
        return torch.from_numpy(np.stack([np.interp(frames, known, column) for column in values.T], axis=1)).float()

    orientations, accelerations = torch.eye(3).repeat(len(frames), 6, 1, 1), torch.zeros(len(frames), 6, 3)
    distances = torch.zeros(len(frames), len(DISTANCES))
    working = [number for number, sensor in enumerate(SENSORS) if sensor != sensors.dropped]
    for number in working:
        quaternions = _columns(path, columns, TURNS[number])
        felt = _columns(path, columns, ACCELERATIONS[number])
        is_rotation = (quaternions.norm(dim=1, keepdim=True) - 1).abs() <= 0.1
        is_marked = (quaternions == quaternions[:, :1]).all(1, keepdim=True) | quaternions.isnan().any(1, keepdim=True)
        if not (is_rotation | is_marked).all():
            raise UserError(f"{', '.join(TURNS[number])} in {path} must be a quaternion of length 1, or empty.")
        has_failed = (felt.abs() > MOST_ACCELERATION).any(1, keepdim=True)
        has_failed |= ~is_rotation & (felt == felt[:, :1]).all(1, keepdim=True)
        if has_failed.double().mean() > 0.5:
            raise UserError(f"Most of {', '.join(ACCELERATIONS[number])} in {path} are no readings. Give them in m/s².")
        turns = to_6d(from_quaternion(quaternions.where(is_rotation, math.nan)))
        orientations[:, number] = from_6d(resampled(TURNS[number], turns))
        accelerations[:, number] = resampled(ACCELERATIONS[number], felt.masked_fill(has_failed, math.nan))
    for number, pair in enumerate(PAIRS.T.tolist()):
        if sensors.uwb and set(pair) <= set(working):
            names = [DISTANCES[number]]
            meters = _columns(path, columns, names)
            meters = meters.where(meters > 0, math.nan)
            if meters.nanquantile(0.25) > 3 * skeleton.height:
                raise UserError(
                    f"{names[0]} in {path} is about {meters.nanmedian():.0f}. Give the distances in metres."
                )
            meters = meters.where(meters < 3 * skeleton.height, math.nan)
            distances[:, number] = resampled(names, meters, holds=True)[:, 0]
    return Measurements(orientations, accelerations, distances, sensors.dropped)


def _columns(path: Path, columns: dict[str, list[str]], names: list[str]) -> Tensor:
    if missing := [name for name in names if name not in columns]:
        raise UserError(f"{path} has no column {missing[0]}. The run's example-recording.csv shows all that it needs.")
    try:
        values = [[_number(cell) for cell in columns[name]] for name in names]
    except ValueError as error:
        raise UserError(f"{path}: {' or '.join(names)} has a cell that is not a number ({error}).") from None
    return torch.tensor(values, dtype=torch.float64).T


def _number(cell: str) -> float:
    return math.nan if cell.strip().lower() in NO_READING else float(cell.replace(",", "."))


def _read_columns(path: Path) -> dict[str, list[str]]:
    lines = [line for line in read_text(path, MOST_MIB, "a recording").splitlines() if line.strip(" \t,;\x1a")]
    if lines and FORMAT[2:-1] in lines[0] and not lines[0].strip('" \t,;').endswith(FORMAT[2:]):
        raise UserError(f"{path} is in a newer format than this accel-train reads. Upgrade it.")
    lines = [line for line in lines if not line.lstrip('" ').startswith(("#", "sep="))] or [""]
    lines = lines[next((number for number, line in enumerate(lines[:20]) if "_qw" in line.lower()), 0) :]  # a title
    try:
        header, *rows = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count), skipinitialspace=True)
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV file ({error}). Save the recording as one.") from None
    if len(header) > MOST_COLUMNS:
        raise UserError(f"{path} has {len(header):,} columns. Give each channel a column, and each moment a row.")
    names = [name.strip().lower() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path} has the column {repeated[0]} twice. Keep one.")
    if long := [number for number, row in enumerate(rows, 1) if any(cell.strip() for cell in row[len(names) :])]:
        raise UserError(f"Row {long[0]} of {path} has more cells than the header has names. Fix it.")
    return {name: [row[n] if n < len(row) else "" for row in rows] for n, name in enumerate(names)}
