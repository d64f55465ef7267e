"""The field: density and features on a sparse grid, and a small network that shades each ray once."""

import math

import torch
from torch import Tensor, nn

from accel_train.recipes.constants import beside
from accel_train.recipes.radiance.grid import SparseGrid, coordinates_of
from accel_train.recipes.radiance.marching import Paths, Samples, march, step_length
from accel_train.recipes.scenes import volume
from accel_train.recipes.scenes.bounds import Bounds
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.interpolation import blend, corner_weights
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.scenes.rendering import WHITE, Rendering, render_image

FIRST_DENSITY = 0.3  # per half of the grid's width: a thin fog
SOLID_FROM = 0.8  # of the radius of contracted space
MAX_OPTICAL_DEPTH = 6.0  # behind this, less than 0.3% of the light is left
LEAST_COLORED_WEIGHT = 2e-3
NEAR_SHARE = 0.8  # of a camera's distance from the subject


class RadianceField(nn.Module):
    def __init__(self, bounds: Bounds, orbit: Orbit, first_resolution: int, channels: int) -> None:
        super().__init__()
        self.bounds, self.orbit = bounds, orbit
        ticks = (torch.arange(first_resolution) + 0.5) * 2 / first_resolution - 1
        radii = torch.cartesian_prod(ticks, ticks, ticks).norm(dim=1).view((first_resolution,) * 3)
        reach = math.inf if bounds.is_bounded else 1 + 2 / first_resolution  # contracted space is a ball
        self.grid = SparseGrid(radii < reach, math.log(FIRST_DENSITY), channels)
        if not bounds.is_bounded:
            # The far distance starts solid. Else every ray would rush to end somewhere, and most would end too near.
            vertices = coordinates_of(self.grid.lookup.vertices, first_resolution + 1) * (2 / first_resolution) - 1
            solidity = (vertices.norm(dim=1, keepdim=True) - SOLID_FROM) / (1 - SOLID_FROM)
            self.grid.log_density.data += 6 * solidity.clamp(0, 1)
        last = nn.Linear(64, 3)
        nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)
        self.shader = nn.Sequential(nn.Linear(channels + 3, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), last)

    def forward(self, origins: Tensor, directions: Tensor, background: Tensor) -> Rendering:
        count, grid = len(origins), self.grid
        with torch.autocast(origins.device.type, enabled=False):  # positions need all of float32
            paths, samples, rows, corners = self._visible_samples(origins, directions)
            weights = volume.sample_weights(self._optical_depths(rows, corners), samples.rays, count)
            opacity = volume.sum_by_ray(weights, samples.rays, count)
            distances = paths.distances(samples.rays, samples.marks[:, None])[:, 0] * self.bounds.radius
            depth = volume.sum_by_ray(weights * distances, samples.rays, count) / opacity.clamp(min=1e-6)
            penalties = self._penalties(paths, samples, weights, distances) if self.training else {}

            # Features cost most, so faint samples go without: a ray's look is the mean of its stronger ones.
            strong = (weights > LEAST_COLORED_WEIGHT).nonzero()[:, 0]
            rays, shares = samples.rays.index_select(0, strong), weights.index_select(0, strong)[:, None]
            features = blend(grid.features, rows.index_select(0, strong), corners.index_select(0, strong))
            strong_share = volume.sum_by_ray(shares, rays, count)
            features = volume.sum_by_ray(features * shares, rays, count) / (strong_share + 1e-4)
        color = torch.sigmoid(features[:, :3] + self.shader(torch.cat([features, directions], dim=1)))
        return Rendering(background + opacity[:, None] * (color - background), opacity, depth, None, penalties)

    def _penalties(self, paths: Paths, samples: Samples, weights: Tensor, distances: Tensor) -> dict[str, Tensor]:
        count = len(paths.origins)
        penalties = {"distortion": volume.distortion(weights, samples.marks, samples.rays, count) / count}
        if not self.bounds.is_bounded:
            # What only a few cameras see could hang right before them, and would then block the views between.
            to_subject = paths.origins.norm(dim=1).clamp(min=1e-3).index_select(0, samples.rays) * self.bounds.radius
            penalties["near"] = (weights * (NEAR_SHARE - distances / to_subject).relu().square()).sum() / count
        return penalties

    def depth_error(self, origins: Tensor, points: Tensor) -> Tensor:
        """How far, relative to their distances, the rays from `origins` end from the `points` that they aim at."""
        with torch.autocast(origins.device.type, enabled=False):
            lengths = (points - origins).norm(dim=1)
            paths, samples, rows, corners = self._visible_samples(origins, (points - origins) / lengths[:, None])
            weights = volume.sample_weights(self._optical_depths(rows, corners), samples.rays, len(origins))
            distances = paths.distances(samples.rays, samples.marks[:, None])[:, 0] * self.bounds.radius
            gaps = (distances / lengths.index_select(0, samples.rays)).clamp(min=1e-6).log().abs().clamp(max=1)
            return 1 - (weights * (1 - gaps)).sum() / len(origins)  # light that ends nowhere counts as far off

    def _optical_depths(self, rows: Tensor, corners: Tensor) -> Tensor:
        # The exponential comes after the interpolation, so that an edge can be sharper than a cell.
        log_depths = blend(self.grid.log_density, rows, corners)[:, 0] + math.log(step_length(self.grid))
        return log_depths.clamp(max=3).exp()

    def _visible_samples(self, origins: Tensor, directions: Tensor) -> tuple[Paths, Samples, Tensor, Tensor]:
        """The samples that light still reaches, with the table rows and weights of their cells' corners."""
        in_cube = (origins - beside(origins, self.bounds.center)) / self.bounds.radius
        paths = Paths(in_cube, directions, self.bounds.is_bounded)
        with torch.no_grad():
            samples = march(self.grid, paths, jitter=self.training)
            rows = self.grid.lookup.corner_rows.index_select(0, samples.cells)
            corners = corner_weights(samples.fractions)
            depths = self._optical_depths(rows, corners)
            is_lit = volume.sum_before(depths, samples.rays, len(origins)) < MAX_OPTICAL_DEPTH
            lit = (is_lit & (depths > 1e-4)).nonzero()[:, 0]
        samples, rows = samples.select(lit), rows.index_select(0, lit)
        if not (torch.is_grad_enabled() and (origins.requires_grad or directions.requires_grad)):
            return paths, samples, rows, corners.index_select(0, lit)
        # Each sample keeps its mark and its cell, and moves with its ray.
        positions = paths.points(samples.rays, samples.marks[:, None])[:, 0] * (self.grid.lookup.resolution / 2)
        return paths, samples, rows, corner_weights(samples.fractions + (positions - positions.detach()))

    @torch.no_grad()
    def raise_importance(self, importance: Tensor, origins: Tensor, directions: Tensor) -> None:
        """Raise each cell's entry to the largest weight that it has on any of these rays."""
        _, samples, rows, corners = self._visible_samples(origins, directions)
        weights = volume.sample_weights(self._optical_depths(rows, corners), samples.rays, len(origins))
        importance.scatter_reduce_(0, samples.cells.long(), weights, "amax")

    def render(self, camera: Camera, background: tuple[float, float, float] = WHITE) -> Rendering:
        return render_image(self, camera, self.grid.features.new_tensor(background))
