"""Write splats for the web: as Niantic's SPZ, upright, and centred on the subject."""

import gzip
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import UserError, import_extra
from accel_train.recipes.rotations import from_quaternion, to_quaternion
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.splat.conventions import harmonics_at
from accel_train.recipes.splat.model import Splats
from accel_train.recipes.splat.ply import as_ply
from accel_train.recipes.splat.projection import Gaussians

DISTANCE = 4.0
"""Of the photos from the subject, in the file's unit. Its positions have 24 bits, in steps of 1/4096."""
MOST_COORDINATE = 2047.0
FLAGS_AT, ANTIALIASED = 14, 1
"""The byte of the header, and its bit. The converter sets none."""


def write_spz(path: Path, model: Splats, orbit: Orbit) -> None:
    """y points up, and the orbit's first camera looks along -z."""
    up = torch.tensor(orbit.up)
    right = F.normalize(torch.linalg.cross(up, torch.tensor(orbit.start)), dim=0)
    splats = Gaussians(*(values.detach().float().cpu() for values in model.gaussians))
    splats = turned(splats, torch.stack([right, up, torch.linalg.cross(right, up)]))
    splats = splats._replace(means=DISTANCE * splats.means, log_scales=splats.log_scales + math.log(DISTANCE))
    fits = (splats.means.abs() < MOST_COORDINATE).all(1)
    converter = import_extra("gaussforge", "splat", "Writing splats.spz").GaussForge()
    converted = converter.convert(as_ply(Gaussians(*(values[fits] for values in splats)), []), "ply", "spz")
    if "error" in converted:
        raise UserError(f"Cannot convert the splats to SPZ: {converted['error']}. splats.ply has them.")
    contents = bytearray(gzip.decompress(converted["data"]))
    if model.is_antialiased:
        contents[FLAGS_AT] |= ANTIALIASED
    path.write_bytes(gzip.compress(contents, compresslevel=6, mtime=0))


def turned(splats: Gaussians, rotation: Tensor) -> Gaussians:
    """The same scene after a rotation about the origin, which turns each splat's colours too."""
    count = splats.harmonics.shape[1]
    directions = F.normalize(torch.randn(64, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))
    before, after = (
        torch.stack(harmonics_at(*each.T), dim=1) for each in (directions, directions @ rotation.T.double())
    )
    mixing = (torch.linalg.pinv(after) @ before)[:count, :count].float()  # exact: a rotation keeps each degree apart
    return splats._replace(
        means=splats.means @ rotation.T,
        rotations=to_quaternion(rotation @ from_quaternion(splats.rotations)),
        harmonics=mixing @ splats.harmonics,
    )
