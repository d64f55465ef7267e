"""Write splats in the PLY layout of Kerbl et al.'s code, which splat viewers read."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.recipes.splat.model import Splats
from accel_train.recipes.splat.projection import Gaussians

HARMONICS = 15
"""Some readers take no other number, so lower degrees are filled up with zeros."""


def write_splats(path: Path, model: Splats, origin: Tensor) -> None:
    """Viewers read float32 only, so a scene far from its files' origin stays counted from `origin`."""
    splats = Gaussians(*(values.detach().float().cpu() for values in model.gaussians))
    harmonics = F.pad(splats.harmonics.transpose(1, 2), (0, HARMONICS - splats.harmonics.shape[1]))
    columns = {
        ("x", "y", "z"): splats.means * model.unit + torch.tensor(model.center),
        ("nx", "ny", "nz"): torch.zeros_like(splats.means),
        _numbered("f_dc", 3): splats.colors,
        _numbered("f_rest", 3 * HARMONICS): harmonics.flatten(1),  # all of red's first
        ("opacity",): splats.opacity_logits[:, None],
        _numbered("scale", 3): splats.log_scales + math.log(model.unit),
        _numbered("rot", 4): F.normalize(splats.rotations, dim=1),
    }
    header = ["ply", "format binary_little_endian 1.0"]
    if origin.any():
        header.append("comment origin {} {} {}".format(*origin.tolist()))
    header += [f"element vertex {len(model)}", *(f"property float {name}" for names in columns for name in names)]
    values = torch.cat(list(columns.values()), dim=1).numpy().astype("<f4")
    path.write_bytes("\n".join([*header, "end_header\n"]).encode() + values.tobytes())


def _numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple(f"{name}_{number}" for number in range(count))
