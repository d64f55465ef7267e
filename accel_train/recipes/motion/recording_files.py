"""Recordings of the sensors as CSV files. docs/recipes/motion.md states the columns, axes and units."""

import csv
import math
import re
from dataclasses import dataclass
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
COMMENT = re.compile(r'[" ]*(sep=|#(?!N/A|[A-Z/0]+[!?]))')
"""A row that begins with a spreadsheet's error, like #N/A or #REF!, is none."""
TURNS = [[f"{sensor}_q{axis}" for axis in "wxyz"] for sensor in SENSORS]
ACCELERATIONS = [[f"{sensor}_a{axis}" for axis in "xyz"] for sensor in SENSORS]
DISTANCES = [f"{SENSORS[first]}_to_{SENSORS[second]}" for first, second in PAIRS.T.tolist()]
IMU_COLUMNS = [name for group in (*TURNS, *ACCELERATIONS) for name in group]


def write_recording(path: Path, measured: Measurements) -> None:
    times = torch.arange(len(measured.distances))[:, None] / FPS
    parts = [times, to_quaternion(measured.orientations), measured.accelerations, measured.distances]
    header = ["time", *IMU_COLUMNS, *DISTANCES]
    rows = torch.cat([part.flatten(1) for part in parts], dim=1).numpy()
    np.savetxt(path, rows, fmt="%.7g", delimiter=",", header=f"{FORMAT}\n{','.join(header)}", comments="")


def read_recording(path: Path, skeleton: Skeleton, sensors: Sensors) -> Measurements:
    """At 30 frames a second. It passes over empty cells, and a logger's marks for a failed reading."""
    table = _read_table(path)
    times = table.numbers(["time"])[:, 0]
    if len(times) < 2:
        raise UserError(f"{path} has under two rows of readings. Give from 0.3 s to an hour of them.")
    if untimed := (~times.isfinite()).nonzero()[:, 0].tolist():
        raise UserError(f"Line {table.lines[untimed[0]]} of {path} has no time. Give it one, or remove it.")
    if stalled := (times.diff() <= 0).nonzero()[:, 0].tolist():
        line = table.lines[stalled[0] + 1]
        raise UserError(f"The time in {path} does not rise at line {line}. Sort the rows, and remove repeats.")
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
        quaternions = table.numbers(TURNS[number])
        felt = table.numbers(ACCELERATIONS[number])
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
            meters = table.numbers(names)
            meters = meters.where(meters > 0, math.nan)
            if meters.nanquantile(0.25) > 3 * skeleton.height:
                raise UserError(
                    f"{names[0]} in {path} is about {meters.nanmedian():.0f}. Give the distances in metres."
                )
            meters = meters.where(meters < 3 * skeleton.height, math.nan)
            distances[:, number] = resampled(names, meters, holds=True)[:, 0]
    return Measurements(orientations, accelerations, distances, sensors.dropped)


@dataclass(frozen=True)
class _Table:
    path: Path
    names: list[str]
    rows: list[list[str]]
    lines: list[int]
    """Where each row begins in the file."""

    def numbers(self, names: list[str]) -> Tensor:
        """(rows, names), with NaN for no reading."""
        if missing := [name for name in names if name not in self.names]:
            raise UserError(
                f"{self.path} has no column {missing[0]}. The run's example-recording.csv shows all that it needs."
            )
        columns = map(self.names.index, names)
        values = [[self._number(row, column) for row in range(len(self.rows))] for column in columns]
        return torch.tensor(values, dtype=torch.float64).T

    def _number(self, row: int, column: int) -> float:
        cell = self.rows[row][column] if column < len(self.rows[row]) else ""
        if cell.strip().lower() in NO_READING:
            return math.nan
        try:
            return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            raise UserError(
                f"Line {self.lines[row]} of {self.path} has {cell[:40]!r} as its {self.names[column]}, which is not a "
                "number. Write it like -1234.5, or remove that line."
            ) from None


def _read_table(path: Path) -> _Table:
    (_, header), *rest = _read_rows(path).items()
    if len(header) > MOST_COLUMNS:
        raise UserError(f"{path} has {len(header):,} columns. Give each channel a column, and each moment a row.")
    names, rows = [name.strip().lower() for name in header], dict(rest)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path} has the column {repeated[0]} twice. Keep one.")
    # A cell too many or too few moves all later ones into other columns. But a row may end before the distances, which
    # come less often, or before columns that are not read.
    known, distances = {"time", *IMU_COLUMNS, *DISTANCES}, set(DISTANCES).intersection(names)
    for line, row in rest:
        is_long = any(cell.strip() for cell in row[len(names) :])
        is_short = known.intersection(names[len(row) :]) not in (set(), distances)
        if is_short and line == rest[-1][0]:  # the logger was switched off in it, perhaps within a number
            del rows[line]
        elif is_long or is_short:
            raise UserError(
                f"Line {line} of {path} has {len(row)} cells, and the header has {len(names)}. Give it one for each "
                "column, even if empty, or remove it."
            )
    return _Table(path, names, list(rows.values()), list(rows))


def _read_rows(path: Path) -> dict[int, list[str]]:
    """From the header on, by the line at which each begins."""
    text = read_text(path, MOST_MIB, "a recording")
    lines = {number: line for number, line in enumerate(text.splitlines(), 1) if line.strip(" \t,;\x1a")}
    first = next(iter(lines.values()), "")
    if FORMAT[2:-1] in first and not first.strip('" \t,;').endswith(FORMAT[2:]):
        raise UserError(f"{path} is in a newer format than this accel-train reads. Upgrade it.")
    numbers = [number for number, line in lines.items() if not COMMENT.match(line)]
    if not numbers:
        raise UserError(f"{path} is empty. Export the recording again.")
    header = next((number for number in numbers[:20] if "_qw" in lines[number].lower()), numbers[0])  # below a title
    numbers = numbers[numbers.index(header) :]
    delimiter = max(",;\t", key=lines[header].count)
    # Unless it is strict, a quotation mark that is never closed takes all later rows into its cell.
    reader = csv.reader((lines[number] for number in numbers), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    while reader.line_num < len(numbers):
        line = numbers[reader.line_num]
        try:
            rows[line] = next(reader)
        except csv.Error as error:
            raise UserError(
                f"{path} is not a CSV file from line {line} on ({error}). Check that line's quotation marks, or save "
                "the recording as CSV."
            ) from None
    return rows
