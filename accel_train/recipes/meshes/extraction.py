"""The zero level of a signed distance field in the cube from -1 to 1, as a mesh."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import Mesh, import_extra

Field = Callable[[Tensor], Tensor]

CHUNK_POINTS = 2**15
FIRST_CELLS = 64


def in_chunks(field: Field, points: Tensor) -> Tensor:
    return torch.cat([field(chunk).float() for chunk in points.split(CHUNK_POINTS)])


def lattice(count: int, device: torch.device | str = "cpu") -> Tensor:
    """(count³, 3), z fastest."""
    return torch.cartesian_prod(*[torch.linspace(-1, 1, count, device=device)] * 3)


@torch.no_grad()
def sample_field(field: Field, cells: int, device: torch.device) -> Tensor:
    """On a lattice of `cells` + 1 points a side. Only near the surface is the field asked at the finer steps."""
    if cells <= FIRST_CELLS or cells % 2:
        return in_chunks(field, lattice(cells + 1, device)).view((cells + 1,) * 3).cpu()
    coarse = sample_field(field, cells // 2, device)[None, None]
    values = F.interpolate(coarse, size=(cells + 1,) * 3, mode="trilinear", align_corners=True)[0, 0]
    is_near = values.abs() < 6 / cells
    values[is_near] = in_chunks(field, is_near.nonzero().to(device) * (2 / cells) - 1).cpu()
    return values


def extract_mesh(field: Field, cells: int, device: torch.device, least_share: float = 0.0) -> Mesh:
    """Closed, with outward faces. Loose parts with under `least_share` of the largest one's faces are dropped."""
    measure = import_extra("skimage.measure", "mesh", "Extracting a mesh")
    values = F.pad(sample_field(field, cells, device), (1,) * 6, value=1.0).numpy()
    if not values.min() < 0:
        return Mesh(torch.zeros(0, 3), torch.zeros(0, 3, dtype=torch.long))
    vertices, faces, _, _ = measure.marching_cubes(values, 0.0)
    if least_share:
        parts = import_extra("igl", "mesh", "Extracting a mesh").vertex_components(faces.astype(np.int64))[faces[:, 0]]
        sizes = np.bincount(parts)
        used, faces = np.unique(faces[sizes[parts] >= least_share * sizes.max()], return_inverse=True)
        vertices, faces = vertices[used], faces.reshape(-1, 3)
    return Mesh(torch.from_numpy((vertices - 1) * (2 / cells) - 1), torch.from_numpy(faces.astype(np.int64)))


def in_world(mesh: Mesh, center: Sequence[float], radius: float) -> Mesh:
    """In float64, which a small thing far from the origin needs."""
    return Mesh(mesh.vertices.double() * radius + torch.tensor(center, dtype=torch.float64), mesh.faces, mesh.colors)
