"""From raw IMUs, strapped on at any angle and each with a heading of its own, to the bones' rotations.

The wearer holds two poses. In the first, each bone's rotation is known, and gravity tells what is up. From there to
the second, each bone tilts about the body's left-right axis, which tells each sensor's heading.
"""

import itertools
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.motion.clips import FPS
from accel_train.recipes.motion.measures import GRAVITY
from accel_train.recipes.motion.sensors import Measurements, sensor_distances
from accel_train.recipes.motion.skeleton import SENSORS, Skeleton
from accel_train.recipes.rotations import degrees_between, from_6d, nearest_rotation, rotate, swing, to_quaternion

POSES = (
    "Begin the recording with two poses, and hold each still for two seconds: stand upright with the arms hanging; "
    "then bend the knees, lean forwards, look down, and hold the forearms out in front."
)
TILTS = torch.tensor([-1.0, -1, 1, 1, 1, 1])
"""From the first pose to the second, about the axis to the left: the forearms swing up, and all else tips forwards."""
WITHIN_SECONDS, STILL_DEGREES, STILL_SHARE_OF_GRAVITY = 30, 3.0, 0.15
LEAST_TILT_DEGREES, MOST_SKEW_DEGREES, MOST_GRAVITY_DEGREES = 10, 35, 15
MOST_DISTANCE_ERROR = 0.12
"""Of the body's height, between the first pose's distances and those of someone who stands so."""
Z = torch.tensor([0.0, 0, 1])


def upright_axes(skeleton: Skeleton, mean_pose: Tensor) -> Tensor:
    """(3, 3): the body's left, up and forward as columns, in the pelvis's axes, as the training clips have them."""
    joints = skeleton.positions(from_6d(mean_pose))
    up = F.normalize(joints[skeleton.sensors[4]] - joints[skeleton.feet].mean(0), dim=0)
    left_hip, right_hip = joints[skeleton.upper_limbs[2:]]
    forward = F.normalize(torch.linalg.cross(left_hip - right_hip, up), dim=0)
    return torch.stack([torch.linalg.cross(up, forward), up, forward], dim=1)


def world_axes(skeleton: Skeleton) -> Tensor:
    """Likewise in the clips' world, for someone who faces along one of its axes."""
    up = torch.tensor(skeleton.up)
    left = up.abs().roll(-1)
    return torch.stack([left, up, torch.linalg.cross(left, up)], dim=1)


def standing_pose(skeleton: Skeleton, mean_pose: Tensor) -> Tensor:
    """(J, 3, 3) in the world: the clips' mean pose, upright, and with each limb swung straight down."""
    rotations = world_axes(skeleton) @ upright_axes(skeleton, mean_pose).T @ from_6d(mean_pose)
    for joints in zip(skeleton.upper_limbs, skeleton.sensors, skeleton.sensor_places, strict=False):
        for top, bottom in itertools.pairwise(joints):
            positions = skeleton.positions(rotations)
            is_below = skeleton.ancestry[:, top] > 0
            rotations[is_below] = (
                swing(positions[top] - positions[bottom], torch.tensor(skeleton.up)) @ rotations[is_below]
            )
    return rotations


def holds_gravity(measured: Measurements, skeleton: Skeleton) -> bool:
    """Without it, an acceleration averages to about nothing. With it, to 9.8, or in units of g to 1 upwards."""
    working = _working(measured)
    as_given = measured.accelerations[:, working].mean(0)
    turned = rotate(measured.orientations, measured.accelerations)[:, working].mean(0)
    if (as_given.norm(dim=1) > GRAVITY / 2).any() or (turned.norm(dim=1) > GRAVITY / 2).all():
        return True
    upwards = itertools.product((as_given, turned), (Z, -Z, torch.tensor(skeleton.up)))
    return any(bool(((means - up).norm(dim=1) < 0.3).all()) for means, up in upwards)


def calibrate(raw: Measurements, skeleton: Skeleton, mean_pose: Tensor, path: Path) -> Measurements:
    """`raw` has each sensor's own rotation in a world with z up, and what its accelerometer feels."""
    working, standing = _working(raw), standing_pose(skeleton, mean_pose)
    stretches = _still_stretches(raw)
    if len(stretches) < 2:
        raise UserError(
            f"The accelerations in {path} hold gravity, so it is taken as raw and must be calibrated. But its first "
            f"{WITHIN_SECONDS} seconds have {len(stretches)} still stretches. {POSES}"
        )
    faults = {pair: _fault_of(raw, *pair, standing, skeleton) for pair in itertools.pairwise(stretches)}
    poses = next((pair for pair, fault in faults.items() if fault is None), None)
    if poses is None:
        (first, second), fault = next(iter(faults.items()))
        times = f"{first.start / FPS:.1f} s and {second.start / FPS:.1f} s"
        raise UserError(f"{path} cannot be calibrated by the poses at {times}: {fault}. {POSES}")
    felt = _felt_in_world(raw, poses, path)

    orientations, accelerations = raw.orientations.clone(), raw.accelerations.clone()
    upright, bent = (nearest_rotation(raw.orientations[stretch].mean(0)) for stretch in poses)
    for sensor in working:
        tilt = TILTS[sensor] * _rotation_vector(bent[sensor] @ upright[sensor].T)
        forward = F.normalize(torch.linalg.cross(tilt, Z), dim=0)
        R_world_own = world_axes(skeleton) @ torch.stack([torch.linalg.cross(Z, forward), Z, forward])
        R_sensor_bone = (R_world_own @ upright[sensor]).T @ standing[skeleton.sensors[sensor]]
        orientations[:, sensor] = R_world_own @ raw.orientations[:, sensor] @ R_sensor_bone
        accelerations[:, sensor] = (felt[:, sensor] - GRAVITY * Z) @ R_world_own.T
    return Measurements(orientations, accelerations, raw.distances, raw.dropped)


def _working(measured: Measurements) -> list[int]:
    return [number for number, sensor in enumerate(SENSORS) if sensor != measured.dropped]


def _rotation_vector(rotation: Tensor) -> Tensor:
    quaternion = to_quaternion(rotation)
    w, axis = quaternion[0].abs(), quaternion[1:] * (-1 if quaternion[0] < 0 else 1)
    return F.normalize(axis, dim=0) * 2 * torch.atan2(axis.norm(), w)


def _still_stretches(raw: Measurements) -> list[range]:
    """Of frames in which no sensor moves, each for a second or more."""
    working, end, third = _working(raw), WITHIN_SECONDS * FPS, FPS // 3
    orientations, accelerations = raw.orientations[:end, working], raw.accelerations[:end, working]
    if len(orientations) < FPS:
        return []
    smooth = orientations.unfold(0, third, 1).mean(-1).unfold(0, FPS - third + 1, 1).movedim(-1, 1)
    turning = degrees_between(smooth, smooth[:, :1]).amax((1, 2))
    seconds = accelerations.unfold(0, FPS, 1)
    shaking = (seconds.std(3).norm(dim=2) / seconds.mean(3).norm(dim=2)).amax(1)
    is_still = ((turning < STILL_DEGREES) & (shaking < STILL_SHARE_OF_GRAVITY)).tolist()
    runs = [list(starts) for still, starts in itertools.groupby(range(len(is_still)), is_still.__getitem__) if still]
    return [range(starts[0] + third, starts[-1] + FPS - third) for starts in runs]


def _fault_of(raw: Measurements, first: range, second: range, standing: Tensor, skeleton: Skeleton) -> str | None:
    """Why these two stretches are not the two poses."""
    before, after = (nearest_rotation(raw.orientations[stretch].mean(0)) for stretch in (first, second))
    for sensor in _working(raw):
        x, y, z = _rotation_vector(after[sensor] @ before[sensor].T).rad2deg().tolist()
        if math.hypot(x, y) < LEAST_TILT_DEGREES:
            return f"the {SENSORS[sensor]} tilts by {math.hypot(x, y):.0f}°, and must by {LEAST_TILT_DEGREES}° or more"
        if math.degrees(math.atan2(abs(z), math.hypot(x, y))) > MOST_SKEW_DEGREES:
            return f"the {SENSORS[sensor]} turns about z as it tilts. Is z up, and is qw the quaternion's real part?"
    measured = raw.distances[first].median(0).values
    expected = sensor_distances(skeleton.positions(standing), skeleton)[measured > 0]
    measured = measured[measured > 0]
    if len(measured) and (measured * expected.sum() / measured.sum() - expected).abs().mean() > (
        MOST_DISTANCE_ERROR * skeleton.height
    ):
        return "the distances in the first are not those of someone who stands with the arms hanging"
    return None


def _felt_in_world(raw: Measurements, poses: tuple[range, range], path: Path) -> Tensor:
    """The accelerations in m/s² and in each sensor's world. They may be given so, or in its own axes, or in g."""
    working = _working(raw)
    for felt in (rotate(raw.orientations, raw.accelerations), raw.accelerations):
        at_rest = torch.stack([felt[stretch][:, working].mean(0) for stretch in poses])
        if (F.normalize(at_rest, dim=2)[..., 2] > math.cos(math.radians(MOST_GRAVITY_DEGREES))).all():
            for unit in (1, GRAVITY):
                if ((at_rest.norm(dim=2) * unit / GRAVITY - 1).abs() < 0.15).all():
                    return felt * unit
            raise UserError(
                f"At rest, the accelerations in {path} are about {at_rest.norm(dim=2).median():.3g}. "
                "Give them in m/s² or in g."
            )
    raise UserError(
        f"At rest, the accelerations in {path} do not point along +z once their quaternions have turned them. A "
        "quaternion must turn the sensor's axes into a world with z up, and a sensor at rest feels +9.8 m/s² upwards."
    )
