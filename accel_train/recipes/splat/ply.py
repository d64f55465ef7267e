"""Read and write splats in the PLY layout of Kerbl et al.'s code, which other trainers and splat viewers share."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.meshes.ply import read_elements
from accel_train.recipes.splat.model import Splats
from accel_train.recipes.splat.projection import Gaussians

HARMONICS = 15
"""Some readers take no other number, so lower degrees are filled up with zeros."""
MOST_MIB = 4096
MOST_LOGIT = 15.0
"""Other trainers write an infinite one for a splat that is wholly opaque."""
ANTIALIASED = "SplatRenderMode: mip"
"""The comment by which Brush marks splats that were trained with antialiasing."""


class SplatFile(NamedTuple):
    splats: Gaussians
    """Its `means` are in float64, and count from the origin of the scene's files."""
    up: list[float] | None
    is_antialiased: bool


def write_splats(path: Path, model: Splats, origin: Tensor, up: list[float] | None = None) -> None:
    """Viewers read float32 only, so a scene far from its files' origin stays counted from `origin`."""
    splats = Gaussians(*(values.detach().float().cpu() for values in model.gaussians))
    in_scene = splats._replace(
        means=splats.means * model.unit + torch.tensor(model.center),
        log_scales=splats.log_scales + math.log(model.unit),
    )
    vectors = {"origin": origin.tolist() if origin.any() else None, "up": up}
    comments = ["{} {} {} {}".format(name, *xyz) for name, xyz in vectors.items() if xyz]
    if model.is_antialiased:
        comments.append(ANTIALIASED)
    path.write_bytes(as_ply(in_scene, comments))


def as_ply(splats: Gaussians, comments: list[str]) -> bytes:
    harmonics = F.pad(splats.harmonics.transpose(1, 2), (0, HARMONICS - splats.harmonics.shape[1]))
    columns = {
        ("x", "y", "z"): splats.means,
        ("nx", "ny", "nz"): torch.zeros_like(splats.means),
        _numbered("f_dc", 3): splats.colors,
        _numbered("f_rest", 3 * HARMONICS): harmonics.flatten(1),  # all of red's first
        ("opacity",): splats.opacity_logits[:, None],
        _numbered("scale", 3): splats.log_scales,
        _numbered("rot", 4): F.normalize(splats.rotations, dim=1),
    }
    # Kerbl et al.'s viewer takes the count from the third line, so comments come last.
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(splats.means)}"]
    header += [f"property float {name}" for names in columns for name in names]
    header += [f"comment {text}" for text in comments]
    values = torch.cat(list(columns.values()), dim=1).numpy().astype("<f4")
    return "\n".join([*header, "end_header\n"]).encode() + values.tobytes()


def _numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple(f"{name}_{number}" for number in range(count))


def read_splats(path: Path) -> SplatFile:
    """With properties in any order, and harmonics up to degree 3. Splats that are not finite are left out."""
    elements, header = read_elements(path, MOST_MIB, "a file of splats")
    vertices = elements.get("vertex", {})

    def columns(*names: str) -> Tensor:
        if missing := [name for name in names if name not in vertices]:
            raise UserError(f"{path} holds no 3D Gaussian splats: {_why_not(elements, missing[0])}")
        return torch.from_numpy(np.stack([vertices[name] for name in names], axis=1).astype(np.float32))

    means = columns("x", "y", "z").double() + torch.tensor(_stated(header, "origin") or [0, 0, 0], dtype=torch.float64)
    rest = sum(name.startswith("f_rest_") for name in vertices)
    if rest not in (0, 9, 24, 45):
        raise UserError(f"{path} has {rest} f_rest values per splat. Harmonics up to degree 3 have 0, 9, 24 or 45.")
    splats = Gaussians(
        means=means,
        colors=columns(*_numbered("f_dc", 3)),
        log_scales=columns(*_numbered("scale", 3)),
        rotations=columns(*_numbered("rot", 4)),
        opacity_logits=columns("opacity")[:, 0].clamp(-MOST_LOGIT, MOST_LOGIT),
        harmonics=columns(*_numbered("f_rest", rest)).unflatten(1, (3, -1)).mT
        if rest
        else torch.zeros(len(means), 0, 3),
    )
    is_finite = torch.stack([values.isfinite().reshape(len(means), -1).all(1) for values in splats if values.numel()])
    if not is_finite.all(0).any():
        raise UserError(f"{path} has no splat whose values are all finite. Export it again.")
    up = _stated(header, "up")
    if axis := re.search(r"(?im)^comment vertical axis: *([xyz])", header):  # as nerfstudio writes it
        up = [float(axis[1].lower() == name) for name in "xyz"]
    finite = Gaussians(*(values[is_finite.all(0)].contiguous() for values in splats))
    return SplatFile(finite, up, is_antialiased=f"comment {ANTIALIASED}".lower() in header.lower())


def _stated(header: str, name: str) -> list[float] | None:
    number = r" +([-+]?\d+\.?\d*(?:e[-+]?\d{1,2})?)"
    found = re.search(rf"(?m)^comment {name}{number * 3}\s*$", header)
    return [float(word) for word in found.groups()] if found and any(map(float, found.groups())) else None


def _why_not(elements: dict[str, dict[str, object]], missing: str) -> str:
    if "chunk" in elements:
        return "it is a compressed PLY. Export it as a plain one."
    if missing == "scale_2":
        return "they have two scales, as those of 2D Gaussian splatting do, which need another renderer."
    return f"it has no vertices with the property {missing}. Give the PLY that a splat trainer has written."
