"""NeuS's volume rendering of a distance field, with samples only near its first surface along each ray."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.recipes.constants import beside
from accel_train.recipes.meshes.extraction import sample_field
from accel_train.recipes.scenes import volume
from accel_train.recipes.scenes.bounds import Bounds
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.scenes.rendering import WHITE, Rendering, render_image
from accel_train.recipes.surface.field import FEATURES, DistanceField, Probe
from accel_train.recipes.surface.surroundings import Surroundings

CACHE_CELLS = 64
BAND = 4.5  # in widths of the surface's blur: beyond it, about 1% of a ray's weight is left
STEP = 1.5  # in the same widths
FREE_POINTS = 0.25  # per ray, anywhere in the cube, where the field is held to be a distance too


class SurfaceModel(nn.Module):
    cache: Tensor
    """The field on a coarse lattice, a few steps old: it says where samples are worth taking."""
    least_sharpness: Tensor

    def __init__(self, field: DistanceField, width: int, bounds: Bounds, orbit: Orbit) -> None:
        super().__init__()
        self.field, self.bounds, self.orbit = field, bounds, orbit
        layers = [nn.Linear(FEATURES + field.encoded + 9, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.color = nn.Sequential(*layers, nn.Linear(width, 3), nn.Sigmoid())
        self.sharpness = nn.Parameter(torch.tensor([math.log(5.0)]))
        self.surroundings = None if bounds.is_bounded else Surroundings()
        self.register_buffer("least_sharpness", torch.tensor(20.0))
        self.register_buffer("cache", torch.zeros((CACHE_CELLS + 1,) * 3))

    def inverse_width(self) -> Tensor:
        """NeuS's s. It is learnt above a rising floor, which bounds the samples per ray in a short run."""
        return self.least_sharpness + self.sharpness[0].clamp(max=7).exp()

    def refresh_cache(self) -> None:
        self.cache.copy_(sample_field(self.field, CACHE_CELLS, self.cache.device))

    def forward(self, origins: Tensor, directions: Tensor, background: Tensor) -> Rendering:
        count, sharpness = len(origins), self.inverse_width()
        origins = (origins - beside(origins, self.bounds.center)) / self.bounds.radius
        near, far = volume.box_span(origins, directions)
        rays, depths, step = self._samples(origins, directions, near, far, sharpness)
        along = directions.index_select(0, rays)
        points = origins.index_select(0, rays) + depths[:, None] * along
        probe = self.field.probe(points)

        # The distance at each section's two ends, from its middle and its slope. Only entering the surface is opaque.
        half_fall = F.relu(-(probe.gradients * along).sum(1)) * (step / 2)
        entry, leaving = (F.logsigmoid((probe.distances + sign * half_fall) * sharpness) for sign in (1, -1))
        weights = volume.sample_weights(entry - leaving, rays, count)[:, None]
        normals = F.normalize(probe.gradients, dim=1)
        colors = self.color(torch.cat([probe.features, points, normals, along], dim=1)).float()
        values = torch.cat([colors, normals, depths[:, None], torch.ones_like(weights)], dim=1)
        rgb, normal, depth, opacity = volume.sum_by_ray(weights * values, rays, count).split([3, 3, 1, 1], dim=1)

        if self.surroundings is None:
            rgb = rgb + (1 - opacity) * background
        else:
            rgb = self.surroundings(origins, directions, near, far, rgb, opacity)
        depth = depth / opacity.clamp(min=1e-6) * self.bounds.radius
        penalties = self._penalties(probe, rays, count) if self.training else {}
        return Rendering(rgb, opacity[:, 0], depth[:, 0], F.normalize(normal, dim=1), penalties)

    @torch.compiler.disable  # its lengths follow the sharpness, so it would be compiled anew at each step
    @torch.no_grad()
    def _samples(
        self, origins: Tensor, directions: Tensor, near: Tensor, far: Tensor, sharpness: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's ray and depth, and the step between them. The cache narrows them down, and then the field."""
        width = 1 / float(sharpness)
        step, count, cell = STEP * width, len(origins), 2 / CACHE_CELLS
        per_stretch = max(1, int(cell / step))
        stretch = step * per_stretch
        start = near + step * (torch.rand_like(near) if self.training else 0.5)
        depths = start[:, None] + stretch * torch.arange(int((far - near).max() / stretch) + 1, device=near.device)
        rays, places = (depths < far[:, None]).nonzero().unbind(1)
        depths = depths[rays, places]

        def points_at(rays: Tensor, depths: Tensor) -> Tensor:
            return origins.index_select(0, rays) + depths[:, None] * directions.index_select(0, rays)

        def before_the_first_surface(distances: Tensor, rays: Tensor, reach: float) -> Tensor:
            is_hidden = volume.sum_before((distances < -reach).float(), rays, count) > 0.5
            return ((distances < reach) & ~is_hidden).nonzero()[:, 0]

        middles = points_at(rays, depths + (stretch - step) / 2).flip(1).view(1, -1, 1, 1, 3)
        cached = F.grid_sample(self.cache[None, None], middles, align_corners=True, padding_mode="border").flatten()
        kept = before_the_first_surface(cached, rays, BAND * width + cell)
        rays = rays[kept].repeat_interleave(per_stretch)
        depths = (depths[kept, None] + step * torch.arange(per_stretch, device=near.device)).flatten()
        kept = before_the_first_surface(self.field(points_at(rays, depths)), rays, BAND * width)
        return rays[kept], depths[kept], depths.new_full((), step)

    def _penalties(self, probe: Probe, rays: Tensor, count: int) -> dict[str, Tensor]:
        """Each ray's mean over its samples, so that the terms are means over rays however a batch is split."""
        shares = 1 / volume.sum_by_ray(torch.ones_like(probe.laplacians), rays, count).index_select(0, rays) / count
        free = self.field.probe(torch.rand(math.ceil(FREE_POINTS * count), 3, device=rays.device) * 2 - 1)
        on_rays, anywhere = ((part.gradients.norm(dim=1) - 1).square() for part in (probe, free))
        return {
            "eikonal": (on_rays * shares).sum() + anywhere.mean(),
            "curvature": (probe.laplacians.abs() * shares).sum(),
        }

    def surface_colors(self, points: Tensor) -> Tensor:
        """As seen head-on, for points in the cube."""
        probe = self.field.probe(points)
        normals = F.normalize(probe.gradients, dim=1)
        return self.color(torch.cat([probe.features, points, normals, -normals], dim=1))

    def render(self, camera: Camera, background: tuple[float, float, float] = WHITE) -> Rendering:
        return render_image(self, camera, self.cache.new_tensor(background))
