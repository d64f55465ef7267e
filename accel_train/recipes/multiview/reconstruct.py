"""`accel-train reconstruct RUN IMAGES`"""

import json
import os
from pathlib import Path

import torch
import tyro
from torch import Tensor

from accel_train import Mesh, UserError, load_model
from accel_train.recipes.image_files import by_number, list_images, read_upright
from accel_train.recipes.multiview.geometry import centred_intrinsics, pixel_rays
from accel_train.recipes.multiview.model import GeometryTransformer

CAMERA_COLOR = (1.0, 0.0, 0.0)


def reconstruct(run: Path, images: Path, /, out: Path = Path("points.ply"), frames: int = 8, keep: float = 0.8) -> None:
    """Turn a folder of images into a point cloud with its cameras, by a trained `multiview` run.

    Args:
        run: A run folder or weights file.
        images: The folder. Each image is cropped to the model's shape; depth maps (*.depth.*) are passed over.
        out: The cloud, with the cameras as red pyramids. Their poses go into a JSON file beside it.
        frames: Most images to use, evenly spread.
        keep: The share of points to keep, by confidence.
    """
    paths = sorted((path for path in list_images(images) if ".depth." not in path.name), key=by_number)
    if not paths or frames < 1 or not 0 < keep <= 1:
        raise UserError(
            f"Give a folder with images (not {images}?), --frames 1 or more, and --keep above 0 and at most 1."
        )
    if not out.name or out.suffix.lower() == ".json":
        raise UserError(f"--out {out} must name the cloud, like points.ply. The poses go into a JSON file beside it.")
    if taken := next((path for path in (out, out.with_suffix(".json")) if os.path.lexists(path)), None):
        raise UserError(f"{taken} exists. Choose another --out.")
    if not isinstance(model := load_model(run), GeometryTransformer):
        raise UserError(f"{run} is not a run of the multiview recipe.")
    paths = [paths[index] for index in torch.linspace(0, len(paths) - 1, min(frames, len(paths))).round().long()]
    pixels = torch.stack([read_upright(path, model.size) for path in paths]) / 255
    with torch.no_grad():
        found = model(pixels.permute(0, 3, 1, 2)[None])
    chosen = found.point_confidence.flatten().topk(max(1, round(keep * found.depth.numel()))).indices.sort().values
    rotations, positions, fov = found.rotations[0], found.positions[0], found.fov[0]
    pyramids = torch.cat(
        [_pyramid(view) @ turn.T + place for turn, place, view in zip(rotations, positions, fov, strict=True)]
    )
    colors = torch.cat([pixels.view(-1, 3)[chosen], torch.tensor(CAMERA_COLOR).expand_as(pyramids)])
    out.parent.mkdir(parents=True, exist_ok=True)
    Mesh(torch.cat([found.points.view(-1, 3)[chosen], pyramids]), colors=colors).save(out)
    poses = torch.cat([rotations, positions[..., None]], dim=2).tolist()
    cameras = [
        {"image": p.name, "camera_to_world": pose, "fov_radians": view}
        for p, pose, view in zip(paths, poses, fov.tolist(), strict=True)
    ]
    out.with_suffix(".json").write_text(json.dumps({"format_version": 1, "cameras": cameras}, indent=2))
    print(f"Wrote {out} with {len(chosen):,} points and {len(paths)} cameras, and {out.with_suffix('.json')}")


def _pyramid(fov: Tensor) -> Tensor:
    """Points along the edges of a camera's view, which any viewer of clouds shows."""
    corners = 0.08 * pixel_rays(centred_intrinsics(fov), 2, 2).view(4, 3)[[0, 1, 3, 2]] * torch.tensor([2, 2, 1])
    starts, ends = torch.cat([torch.zeros(4, 3), corners]), torch.cat([corners, corners.roll(1, 0)])
    return torch.lerp(starts, ends, torch.linspace(0, 1, 20)[:, None, None]).view(-1, 3)


def main(arguments: list[str]) -> None:
    tyro.cli(reconstruct, args=arguments, prog="accel-train reconstruct")
