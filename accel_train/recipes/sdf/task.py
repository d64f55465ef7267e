"""The `sdf` recipe: a mesh as a neural signed distance field with levels of detail."""

import logging
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from accel_train import Data, Media, Mesh, Progress, Task, UserError, Viewpoint
from accel_train.recipes.constants import beside
from accel_train.recipes.meshes.extraction import extract_mesh, in_chunks, in_world
from accel_train.recipes.meshes.reading import read_mesh
from accel_train.recipes.meshes.scoring import chamfer
from accel_train.recipes.meshes.solid import Solid
from accel_train.recipes.scenes import shapes
from accel_train.recipes.scenes.cameras import camera_at
from accel_train.recipes.sdf.data import MARGIN, NearPoints, uniform_blocks
from accel_train.recipes.sdf.model import LevelsOfDetail
from accel_train.recipes.sdf.pictures import draw_field, orbit_of, view_layers

log = logging.getLogger(__name__)

LEAST_PART = 1e-3  # of the largest: smaller loose parts of a mesh are specks
Growth = Literal["increasing", "one-by-one", "shrinking", "fine-to-coarse", "last-only"]


def trained_levels(growth: Growth, levels: int, fraction: float) -> range:
    """The run has as many stages as there are levels."""
    stage = min(levels - 1, int(fraction * levels))
    return {
        "increasing": range(stage + 1),
        "one-by-one": range(stage, stage + 1),
        "shrinking": range(stage, levels),
        "fine-to-coarse": range(levels - 1 - stage, levels),
        "last-only": range(levels - 1, levels),
    }[growth]


@dataclass
class Sdf(Task):
    """A mesh as a neural signed distance field with levels of detail."""

    data: Path | None = None
    """An OBJ, PLY, STL or GLB file, up to 1 GiB. None: built-in shapes."""
    levels: int = 5
    """Levels of detail. Each grid has twice the resolution of the one before."""
    first_resolution: int = 16
    """Cells along the coarsest grid."""
    channels: int = 2
    """Features per level."""
    log2_rows: int = 19
    """A grid with more corners than 2 to this power is hashed."""
    width: int = 64
    """Hidden units of each level's decoder."""
    growth: Growth = "increasing"
    """Which levels are trained at each stage of the run."""
    points: int = 500_000
    """Points in each draw: an epoch. --data.redraw-every says how many epochs they serve."""
    mesh_resolution: int = 256
    """Cells along the lattice of the exported mesh."""

    def __post_init__(self) -> None:
        sizes = (self.levels, self.first_resolution, self.channels, self.log2_rows, self.width, self.points // 5)
        if min(*sizes, self.mesh_resolution // 8) < 1 or self.log2_rows > 28:
            raise UserError(
                "The sizes of --task.* must be 1 or more, points 5, mesh-resolution 8; log2-rows 28 at most."
            )

    def default_settings(self) -> dict[str, Any]:
        optim = {"name": "adam", "lr": 3e-3, "options": {"betas": [0.9, 0.99], "eps": 1e-15}, "schedule": "wsd"}
        return {
            "steps": 2000,
            "batch_size": 8192,
            "optim": optim | {"final": 0.01, "warmup": 20, "groups": {"grids": {"lr_scale": 2}}},
            "data": {"redraw_every": 8},
            "eval": {"every": 1000, "batch_size": 1},
            "log": {"every": 50},
            "media": {"samples": 1},
        }

    def build_data(self) -> Data:
        mesh = (
            read_mesh(self.data, "--task.data")
            if self.data
            else extract_mesh(shapes.signed_distance, 128, torch.device("cpu"))
        )
        low, high = mesh.vertices.double().aminmax(dim=0)
        center, radius = (low + high) / 2, float((high - low).max()) / 2 * MARGIN
        self.solid = Solid(Mesh((mesh.vertices - center) / radius, mesh.faces))
        if edges := self.solid.open_edges:
            log.info(
                f"Note: the mesh is open, along {edges} edges. "
                "Its inside is taken from winding numbers, which close the holes."
            )
        val = uniform_blocks(self.solid)
        if not val.tensors[1].any():
            raise UserError(
                f"{self.data} encloses no volume, so it has no inside to learn. Give a flat surface some thickness."
            )
        # The baseline is a ball with the solid's centre and volume, from other points than those that validate.
        with torch.random.fork_rng(devices=[]):
            points = torch.rand(2**14, 3) * 2 - 1
        inside = points[self.solid.contains(points)]
        self.ball = inside.sum(0) / max(1, len(inside)), max(0.1, (6 / math.pi * len(inside) / len(points)) ** (1 / 3))
        return Data(NearPoints(self.solid, self.points), val, info={"center": center, "radius": radius})

    def build_model(self) -> LevelsOfDetail:
        resolutions = [self.first_resolution * 2**level for level in range(self.levels)]
        return LevelsOfDetail(resolutions, self.channels, self.log2_rows, self.width, **self.data_info)

    def before_step(self, model: LevelsOfDetail, progress: Progress) -> None:
        model.level.fill_(trained_levels(self.growth, self.levels, progress.fraction)[-1])

    def losses(self, model: LevelsOfDetail, batch: tuple[Tensor, Tensor], progress: Progress) -> dict[str, Tensor]:
        (points, truth), levels = batch, trained_levels(self.growth, self.levels, progress.fraction)
        # Relative, so that the errors near the surface count most.
        errors = (model.distances(points, levels) - truth).abs() / (truth.abs() + 0.02)
        return {f"level{level}": error.mean() for level, error in zip(levels, errors, strict=True)}

    def metrics(self, model: LevelsOfDetail, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        points, is_inside = batch  # (B, P, 3), (B, P)
        seems_inside = model.distances(points.flatten(0, 1), range(self.levels)).unflatten(1, is_inside.shape) < 0
        in_use, in_ball = seems_inside[model.level], self._to_ball(points) < 0
        seems_inside = torch.cat([seems_inside, in_use[None], in_ball[None]])
        return {"both": (seems_inside & is_inside).sum(2).T, "either": (seems_inside | is_inside).sum(2).T}

    def _to_ball(self, points: Tensor) -> Tensor:
        return (points - beside(points, self.ball[0])).norm(dim=-1) - self.ball[1]

    def summarize(self, values: Any) -> dict[str, Tensor]:
        *by_level, in_use, ball = values["both"].sum(0) / values["either"].sum(0)
        return {"iou": in_use, "iou_baseline": ball} | {f"iou_level{level}": iou for level, iou in enumerate(by_level)}

    def model_metrics(self, model: LevelsOfDetail) -> dict[str, float]:
        meshes = (
            self._mesh(model, level, min(self.mesh_resolution, 4 * cells))
            for level, cells in enumerate(model.grids.resolutions)
        )
        distances = [chamfer(mesh, self.solid) * model.radius for mesh in meshes]
        ball = chamfer(extract_mesh(self._to_ball, 32, torch.device("cpu")), self.solid) * model.radius
        scores = {"chamfer": distances[model.level], "chamfer_baseline": ball}
        return scores | {f"chamfer_level{n}": value for n, value in enumerate(distances)}

    def _mesh(self, model: LevelsOfDetail, level: int, cells: int) -> Mesh:
        return extract_mesh(partial(model.in_cube, level=level), cells, model.level.device, LEAST_PART)

    def visualize(self, model: LevelsOfDetail, batch: Any) -> dict[str, Media]:
        is_y_up = self.data is not None  # as in most mesh files
        return draw_field(partial(in_chunks, model.in_cube), model.level.device, is_y_up)

    def export_files(self, model: LevelsOfDetail, folder: Path) -> None:
        mesh = self._mesh(model, int(model.level), self.mesh_resolution)
        in_world(mesh, model.center, model.radius).save(folder / "mesh.ply")

    def render_view(self, model: LevelsOfDetail, viewpoint: Viewpoint) -> dict[str, Tensor]:
        return view_layers(partial(in_chunks, model.in_cube), camera_at(viewpoint), model.level.device)

    def viewpoints(self, model: LevelsOfDetail) -> dict[str, list[Viewpoint]]:
        return {"orbit": orbit_of(is_y_up=self.data is not None).viewpoints()}
