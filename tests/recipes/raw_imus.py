"""What real IMUs would record of a clip, after the two poses. Written with SciPy, from the docs."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from accel_train.recipes.motion.calibration import standing_pose
from accel_train.recipes.motion.clips import Clip
from accel_train.recipes.motion.sensors import Measurements, simulate

HOLD, MOVE = 60, 30
PREAMBLE = 2 * (HOLD + MOVE)


def _turned(rotation, matrices):
    return torch.from_numpy(rotation.as_matrix()).float() @ matrices


def _between(first, second, frames):
    shares = (1 - np.cos(np.linspace(0, np.pi, frames))) / 2
    way = Rotation.from_matrix((second @ first.mT).numpy()).as_rotvec()
    return torch.stack([_turned(Rotation.from_rotvec(share * way), first) for share in shares])


def with_poses(clip, skeleton, mean_pose, chance, off_degrees=0.0):
    """In each pose, each bone is off by `off_degrees` about a random axis. The clips must have y up."""
    standing = _turned(
        Rotation.from_euler("y", chance.uniform(0, 360), degrees=True), standing_pose(skeleton, mean_pose)
    )
    hips = skeleton.positions(standing)[skeleton.upper_limbs[2:]].numpy()
    left = (hips[0] - hips[1]) * [1, 0, 1]
    degrees = np.full(len(standing), chance.uniform(25, 40))
    for limb, (upper, lower) in enumerate([(-40, -90), (-40, -90), (-45, 25), (-45, 25)]):
        degrees[skeleton.ancestry[:, skeleton.upper_limbs[limb]] > 0] = upper
        degrees[skeleton.ancestry[:, skeleton.sensors[limb]] > 0] = lower + chance.uniform(-5, 5)
    bent = _turned(Rotation.from_rotvec(degrees[:, None] * left / np.linalg.norm(left), degrees=True), standing)
    axes = chance.normal(size=(2, len(standing), 3))
    errors = off_degrees * axes / np.linalg.norm(axes, axis=2, keepdims=True)
    standing, bent = (
        _turned(Rotation.from_rotvec(e, degrees=True), pose) for e, pose in zip(errors, (standing, bent), strict=True)
    )
    parts = [standing.expand(HOLD, -1, 3, 3), _between(standing, bent, MOVE), bent.expand(HOLD, -1, 3, 3)]
    rotations = torch.cat([*parts, _between(bent, clip.rotations[0], MOVE), clip.rotations])
    return Clip(rotations, torch.cat([clip.root[:1].expand(PREAMBLE, 3), clip.root]))


def ideal_and_raw(clip, skeleton, sensors, chance):
    """Both with the same noise. The raw sensors sit at any angle, and each has a heading of its own."""
    ideal = simulate(clip, skeleton, sensors, is_faulty=True)
    headings = Rotation.from_euler("xz", np.stack([np.full(6, 90), chance.uniform(0, 360, 6)], axis=1), degrees=True)
    worn = ideal.orientations @ torch.from_numpy(Rotation.random(6, random_state=chance).as_matrix()).float()
    felt = worn.mT @ (ideal.accelerations + torch.tensor([0, 9.81, 0]))[..., None]
    return ideal, Measurements(_turned(headings, worn), felt[..., 0], ideal.distances)
