"""The `surface` recipe: from posed photos to a mesh, by Neuralangelo's method."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import Data, Mesh, Progress, UserError, import_extra
from accel_train.recipes.meshes.extraction import extract_mesh, in_chunks, in_world
from accel_train.recipes.meshes.reading import read_mesh
from accel_train.recipes.meshes.scoring import Cloud, surface_scores
from accel_train.recipes.meshes.solid import Solid
from accel_train.recipes.scenes import shapes
from accel_train.recipes.scenes.bounds import Bounds
from accel_train.recipes.scenes.hash_grid import HashGrid, geometric_resolutions
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.scenes.quality import psnr
from accel_train.recipes.scenes.task import SceneTask
from accel_train.recipes.scenes.views import Rays, composite
from accel_train.recipes.surface.field import FIRST_RADIUS, DistanceField
from accel_train.recipes.surface.model import SurfaceModel

STEPS_PER_CACHE = 24
LEAST_PART = 0.01  # of the largest: smaller loose parts of the mesh are specks


@dataclass
class Surface(SceneTask):
    """A signed distance field from posed photos, and its mesh."""

    true_mesh: Path | None = None
    """A mesh or point cloud in the scene's coordinates, for val/chamfer and val/fscore. The built-in scene has one."""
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
    fscore_distance: float | None = field(default=None, kw_only=True)
    """Within so many of the scene's units, a point counts as found. None: 1% of the radius of the subject's region."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fscore_distance is not None and not self.fscore_distance > 0:
            raise UserError("--task.fscore-distance must be above 0.")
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
        given = read_mesh(self.true_mesh, "--task.true-mesh", may_be_cloud=True) if self.true_mesh else None
        if not (self.data or given):
            given = extract_mesh(shapes.signed_distance, 256, torch.device("cpu"))
        data = super().build_data()
        self.truth = given and (Solid(given) if given.faces is not None else self._in_region(given.vertices, data))
        return data

    def _in_region(self, points: Tensor, data: Data) -> Cloud:
        """A scan takes in the surroundings too, of which the mesh holds nothing."""
        bounds, origin = data.info["bounds"], torch.tensor(data.info["origin"], dtype=torch.float64)
        is_inside = (points - origin - torch.tensor(bounds.center)).abs().amax(1) <= bounds.radius
        if not is_inside.any():
            raise UserError(
                f"No point of --task.true-mesh {self.true_mesh} lies in the subject's region. Bring it into the "
                "coordinates of the cameras."
            )
        return Cloud(points[is_inside])

    def build_model(self) -> SurfaceModel:
        grid = HashGrid(geometric_resolutions(*self.resolutions, self.levels), self.channels, self.log2_rows)
        return SurfaceModel(
            DistanceField(grid, self.width),
            self.width,
            Bounds(**self.data_info["bounds"]),
            Orbit(**self.data_info["orbit"]),
        )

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
        scores = {"eikonal": float("nan")}
        if len(mesh.vertices):
            points = Solid(mesh).surface_points(20_000).float().to(model.cache.device)
            scores["eikonal"] = float((model.field.probe(points).gradients.norm(dim=1) - 1).square().mean())
        if self.truth:
            threshold = self.fscore_distance or model.bounds.radius / 100
            scores |= surface_scores(self._in_world(mesh, model), self.truth, threshold)
            # The baseline is the ball that the field starts as, in the region that the training views give.
            ball = extract_mesh(lambda points: points.norm(dim=1) - FIRST_RADIUS, 32, torch.device("cpu"))
            baseline = surface_scores(self._in_world(ball, model), self.truth, threshold)
            scores |= {f"{name}_baseline": value for name, value in baseline.items()}
        return scores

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
