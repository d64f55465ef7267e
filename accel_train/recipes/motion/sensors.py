"""Six IMUs and the UWB distances between them, simulated from motion, with their faults."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.recipes.constants import beside
from accel_train.recipes.motion.clips import FPS, Clip
from accel_train.recipes.motion.skeleton import SENSORS, Skeleton
from accel_train.recipes.rotations import from_axis_angle, rotate, to_6d

PAIRS = torch.triu_indices(len(SENSORS), len(SENSORS), offset=1)
READING_WIDTH = 5 * 9 + 6 * 3 + 3 + 6 + PAIRS.shape[1]
VARIED_DEGREES = 7
STANDING_SPEED = 0.25  # m/s: a slower foot is on the ground


@dataclass(frozen=True)
class Sensors:
    """How the sensors err, and how their readings are prepared."""

    acceleration_noise: float = 0.3
    """In m/s², per frame."""
    orientation_noise: float = 1.0
    """In degrees, per frame."""
    orientation_bias: float = 3.0
    """In degrees, constant over a window or clip: a sensor that sits askew."""
    uwb_noise: float = 0.05
    """In metres, per measurement."""
    uwb_rate: float = FPS
    """Distance measurements per second, up to 30. Between them the last one holds."""
    dropped: Literal["left_forearm", "right_forearm", "left_lower_leg", "right_lower_leg", "head"] | None = None
    """A node that gives nothing."""
    uwb: bool = True
    """Use the distances at all."""
    normalize_distances: bool = True
    """Divide distances by the body's height."""
    acceleration_limit: float = 50.0
    """In m/s². Larger accelerations are outliers, and are scaled down to it."""


@dataclass(frozen=True)
class Measurements:
    """What the sensors give, in the world's axes and in the order of `SENSORS`."""

    orientations: Tensor  # (..., T, 6, 3, 3): each bone's turn from the skeleton's rest pose
    accelerations: Tensor  # (..., T, 6, 3), in m/s², without gravity
    distances: Tensor  # (..., T, 15), in metres, in the order of `PAIRS`
    dropped: str | None = None

    @property
    def R_world_pelvis(self) -> Tensor:
        return self.orientations[..., -1, :, :]


@dataclass(frozen=True)
class Recording:
    """What the sensors read and what really happened, both in the frame that the pelvis sensor reports."""

    readings: Tensor  # (..., T, READING_WIDTH)
    R_world_pelvis: Tensor  # (..., T, 3, 3), as measured
    rotations: Tensor  # (..., T, J, 3, 3)
    velocity: Tensor  # (..., T, 3), of the root, in m/s
    is_standing: Tensor  # (..., T, 2), per foot


def rate_of_change(values: Tensor, dim: int) -> Tensor:
    """Per second, from each frame's predecessor. The first frame repeats the second."""
    steps = values.diff(dim=dim) * FPS
    return torch.cat([steps.narrow(dim, 0, 1), steps], dim=dim)


def sensor_distances(positions: Tensor, skeleton: Skeleton) -> Tensor:
    places = beside(positions, torch.tensor(skeleton.sensor_places)[PAIRS])
    return (positions.index_select(-2, places[0]) - positions.index_select(-2, places[1])).norm(dim=-1)


def simulate(clip: Clip, skeleton: Skeleton, sensors: Sensors, is_faulty: bool) -> Measurements:
    positions = skeleton.positions(clip.rotations) + clip.root[..., None, :]
    orientations, distances = clip.rotations[..., list(skeleton.sensors), :, :], sensor_distances(positions, skeleton)
    accelerations = F.pad(positions[..., skeleton.sensor_places, :].diff(n=2, dim=-3), (0, 0, 0, 0, 1, 1)) * FPS**2
    if is_faulty:
        bias = torch.randn_like(accelerations[..., :1, :, :]) * sensors.orientation_bias
        errors = (bias + torch.randn_like(accelerations) * sensors.orientation_noise) * math.pi / 180
        orientations = orientations @ from_axis_angle(errors)
        accelerations = accelerations + sensors.acceleration_noise * torch.randn_like(accelerations)
        measurements = (torch.arange(distances.shape[-2]) * sensors.uwb_rate / FPS).floor()
        distances = distances + sensors.uwb_noise * torch.randn_like(distances)
        distances = distances[..., torch.searchsorted(measurements, measurements), :]
    return Measurements(orientations, accelerations, distances, sensors.dropped if is_faulty else None)


def to_readings(measured: Measurements, skeleton: Skeleton, sensors: Sensors) -> Tensor:
    """What the model takes. In the pelvis sensor's frame, nothing depends on which way the person faces."""
    lengths = measured.accelerations.norm(dim=-1, keepdim=True)
    accelerations = measured.accelerations * (sensors.acceleration_limit / lengths).clamp(max=1)
    distances = measured.distances * sensors.uwb / (skeleton.height if sensors.normalize_distances else 1)
    R_pelvis_world = measured.R_world_pelvis.transpose(-1, -2)
    works = torch.tensor([name != measured.dropped for name in SENSORS]).float()
    readings = [
        ((R_pelvis_world[..., None, :, :] @ measured.orientations) * works[:, None, None])[..., :-1, :, :].flatten(-3),
        (rotate(R_pelvis_world[..., None, :, :], accelerations) * works[:, None]).flatten(-2) / 10,
        rotate(R_pelvis_world, torch.tensor(skeleton.up)),
        to_6d(R_pelvis_world @ rate_of_change(measured.R_world_pelvis, -3)) / 3,
        3 * distances * works[PAIRS].prod(0),
    ]
    return torch.cat(readings, dim=-1)


def distances_in(readings: Tensor, skeleton: Skeleton, sensors: Sensors) -> Tensor:
    """In metres again, and 0 for a pair that gave none."""
    return readings[..., -PAIRS.shape[1] :] / 3 * (skeleton.height if sensors.normalize_distances else 1)


def record(clip: Clip, skeleton: Skeleton, sensors: Sensors, is_faulty: bool) -> Recording:
    measured = simulate(clip, skeleton, sensors, is_faulty)
    R_pelvis_world = measured.R_world_pelvis.transpose(-1, -2)
    feet = (skeleton.positions(clip.rotations) + clip.root[..., None, :])[..., skeleton.feet, :]
    return Recording(
        to_readings(measured, skeleton, sensors),
        measured.R_world_pelvis,
        R_pelvis_world[..., None, :, :] @ clip.rotations,
        rotate(R_pelvis_world, rate_of_change(clip.root, -2)),
        rate_of_change(feet, -3).norm(dim=-1) < STANDING_SPEED,
    )


@contextmanager
def noise_of(clip_name: str) -> Iterator[None]:
    """Within it, the faults are those of this clip, whoever asks: so metrics and exports see one recording."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(clip_name.encode(errors="replace")))
        yield


def varied(windows: Clip, skeleton: Skeleton) -> Clip:
    """With the arms and the head held a little otherwise, so that the model reads the sensors and recalls no clip."""
    rotations = windows.rotations.clone()
    for joint in (*skeleton.upper_limbs[:2], *skeleton.sensors[:2], skeleton.sensors[4]):
        axes = torch.randn(len(rotations), 1, 3) * math.radians(VARIED_DEGREES)
        turn = from_axis_angle(rotate(rotations[:, :, skeleton.parents[joint]], axes))
        below = [other for other in range(len(skeleton.names)) if other == joint or skeleton.ancestry[other, joint]]
        rotations[:, :, below] = turn[:, :, None] @ rotations[:, :, below]
    return Clip(rotations, windows.root)


class Windows:
    """Every stretch of `length` frames that lies within one clip, `varied` at random."""

    def __init__(
        self, clips: Sequence[Clip], length: int, skeleton: Skeleton, sensors: Sensors, is_faulty: bool
    ) -> None:
        self.length, self.setting = length, (skeleton, sensors, is_faulty)
        self.rotations = torch.cat([clip.rotations for clip in clips])
        self.root = torch.cat([clip.root for clip in clips])
        frames_left = torch.cat([torch.arange(len(clip.root), 0, -1) for clip in clips])
        self.starts = (frames_left >= length).nonzero()[:, 0]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitems__(self, indices: list[int]) -> Recording:
        frames = self.starts[indices, None] + torch.arange(self.length)
        return record(varied(Clip(self.rotations[frames], self.root[frames]), self.setting[0]), *self.setting)


class WholeClips:
    def __init__(self, clips: dict[str, Clip], skeleton: Skeleton, sensors: Sensors, is_faulty: bool) -> None:
        self.clips, self.setting = list(clips.items()), (skeleton, sensors, is_faulty)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> tuple[str, Recording]:
        name, clip = self.clips[index]
        with noise_of(name):
            return name, record(clip, *self.setting)
