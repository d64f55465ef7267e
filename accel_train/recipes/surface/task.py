"""The `surface` recipe: from posed photos to a mesh, by Neuralangelo's method."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import Data, Mesh, Progress, UserError, import_extra
from accel_train.recipes.meshes.extraction import extract_mesh, in_chunks, in_world
from accel_train.recipes.meshes.reading import read_mesh
from accel_train.recipes.meshes.solid import Solid, chamfer
from accel_train.recipes.scenes import shapes
from accel_train.recipes.scenes.bounds import Bounds
from accel_train.recipes.scenes.hash_grid import HashGrid, geometric_resolutions
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.scenes.quality import psnr
from accel_train.recipes.scenes.task import SceneTask
from accel_train.recipes.scenes.views import Rays, composite
from accel_train.recipes.surface.field import DistanceField
from accel_train.recipes.surface.model import SurfaceModel

STEPS_PER_CACHE = 24
LEAST_PART = 0.01  # of the largest: smaller loose parts of the mesh are specks


@dataclass
class Surface(SceneTask):
    """A signed distance field from posed photos, and its mesh."""

    true_mesh: Path | None = None
    """A mesh in the scene's coordinates, to report val/chamfer against. The built-in scene has its own."""
    levels: int = 6
    """Levels of the hash grid."""
    first_levels: int = 2
    """How many of them are on at the start."""
    growth_share: float = 0.5
    """Share of the run over which the others are switched on."""
    resolutions: tuple[int, int] = (16, 256)
    """Cells along the coarsest and the finest level."""
    channels: int = 2
    """Features per level."""
    log2_rows: int = 18
    """A level with more corners than 2 to this power is hashed."""
    width: int = 64
    """Hidden units of the distance and colour networks."""
    mesh_resolution: int = 256
    """Cells along the lattice of the exported mesh."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = [self.first_levels, *self.resolutions, self.channels, self.log2_rows, self.width]
        sizes.append(self.mesh_resolution // 8)
        if min(sizes) < 1 or self.first_levels > self.levels or self.log2_rows > 28 or not 0 < self.growth_share <= 1:
            raise UserError(
                "The sizes of --task.* must be 1 or more, mesh-resolution 8; first-levels at most levels, log2-rows "
                "at most 28, and growth-share above 0 and at most 1."
            )

    def default_settings(self) -> dict[str, Any]:
        optim = {"name": "adamw", "lr": 5e-3, "options": {"betas": [0.9, 0.99], "eps": 1e-15}, "warmup": 30}
        groups = {"field.grid": {"lr_scale": 2}, "sharpness": {"lr_scale": 4}}
        return {
            "steps": 2000,
            "batch_size": 1024,
            "ema_decay": 0.95,
            "optim": optim | {"schedule": "wsd", "decay_share": 0.5, "final": 0.03, "groups": groups},
            "loss_weights": {"color": 1, "eikonal": 0.05, "curvature": 1e-4, "mask": 0.1, "psnr": 0, "sharpness": 0},
            "loss_schedules": {"curvature": {"name": "exponential", "warmup": 100, "final": 0.1}},
            "eval": {"every": 1000, "batch_size": 1, "samples": 4},
            "checkpoint": {"keep": 2},
            "log": {"every": 50},
            "media": {"samples": 1},
            "distributed": {"broadcast_buffers": False},  # they change in before_step only, alike everywhere
        }

    def build_data(self) -> Data:
        import_extra("skimage.measure", "mesh", "The surface recipe")  # now, not after the training
        self.truth = Solid(read_mesh(self.true_mesh, "--task.true-mesh")) if self.true_mesh else None
        if not (self.data or self.true_mesh):
            self.truth = Solid(extract_mesh(shapes.signed_distance, 256, torch.device("cpu")))
        return super().build_data()

    def build_model(self) -> SurfaceModel:
        grid = HashGrid(geometric_resolutions(*self.resolutions, self.levels), self.channels, self.log2_rows)
        field = DistanceField(grid, self.width)
        return SurfaceModel(field, self.width, Bounds(**self.data_info["bounds"]), Orbit(**self.data_info["orbit"]))

    def before_step(self, model: SurfaceModel, progress: Progress) -> None:
        grown = min(1.0, progress.fraction / self.growth_share)
        model.field.set_levels(self.first_levels + int(grown * (self.levels - self.first_levels)))
        model.least_sharpness.fill_(20 * 8 ** min(1.0, progress.fraction / 0.8))
        if progress.step % STEPS_PER_CACHE == 0:
            model.refresh_cache()

    def losses(self, model: SurfaceModel, batch: Rays, progress: Progress) -> dict[str, Tensor]:
        background = torch.rand_like(batch.origins)
        seen, truth = model(batch.origins, batch.directions, background), composite(batch.rgba, background)
        terms = {"color": (seen.rgb - truth).abs().mean(), **seen.penalties}
        if model.bounds.is_bounded:  # the images are cut out, so their alpha is a mask
            opacity, alpha = seen.opacity.clamp(1e-3, 1 - 1e-3), batch.rgba[:, 3]
            terms["mask"] = -torch.lerp((1 - opacity).log(), opacity.log(), alpha).mean()
        return terms | {"psnr": psnr(F.mse_loss(seen.rgb.detach(), truth)), "sharpness": model.inverse_width()}

    def model_metrics(self, model: SurfaceModel) -> dict[str, float]:
        mesh = self._mesh(model)
        if not len(mesh.vertices):
            return {"eikonal": float("nan")} | ({"chamfer": float("nan")} if self.truth else {})
        points = Solid(mesh).surface_points(20_000).float().to(model.cache.device)
        figures = {"eikonal": float((model.field.probe(points).gradients.norm(dim=1) - 1).square().mean())}
        if self.truth:
            figures["chamfer"] = chamfer(self._in_world(mesh, model), self.truth)
        return figures

    def _mesh(self, model: SurfaceModel) -> Mesh:
        return extract_mesh(model.field, self.mesh_resolution, model.cache.device, LEAST_PART)

    def _in_world(self, mesh: Mesh, model: SurfaceModel) -> Mesh:
        center = self.origin + torch.tensor(model.bounds.center, dtype=torch.float64)
        return in_world(mesh, center.tolist(), model.bounds.radius)

    def export_files(self, model: SurfaceModel, folder: Path) -> None:
        mesh = self._mesh(model)
        colors = in_chunks(model.surface_colors, mesh.vertices.to(model.cache.device))
        colored = Mesh(mesh.vertices, mesh.faces, colors)
        self._in_world(colored, model).save(folder / "mesh.ply")
