"""Questions to a mesh: points on it, distances to it, and what is inside."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import Mesh, import_extra


class Solid:
    def __init__(self, mesh: Mesh) -> None:
        assert mesh.faces is not None
        self.vertices, self.faces = mesh.vertices.detach().cpu().double().numpy(), mesh.faces.cpu().long().numpy()

    def __getstate__(self) -> dict[str, Any]:
        return {"vertices": self.vertices, "faces": self.faces}  # for a spawned worker; the tree is built again

    @property
    def _igl(self) -> Any:
        return import_extra("igl", "mesh", "Measuring a mesh")

    @cached_property
    def _tree(self) -> Any:
        tree = self._igl.AABB()
        tree.init(self.vertices, self.faces)
        return tree

    @property
    def open_edges(self) -> int:
        edges = np.sort(np.stack([self.faces, np.roll(self.faces, 1, axis=1)], axis=2).reshape(-1, 2), axis=1)
        return int((np.unique(edges[:, 0] * len(self.vertices) + edges[:, 1], return_counts=True)[1] == 1).sum())

    def surface_points(self, count: int) -> Tensor:
        """Uniform by area, from torch's global generator."""
        a, b, c = torch.from_numpy(self.vertices[self.faces]).unbind(1)
        areas = torch.linalg.cross(b - a, c - a).norm(dim=1).cumsum(0)
        chosen = torch.searchsorted(areas, torch.rand(count, dtype=torch.float64) * areas[-1]).clamp(max=len(a) - 1)
        shares = F.normalize(torch.empty(count, 3, dtype=torch.float64).exponential_(), p=1, dim=1)
        return shares[:, :1] * a[chosen] + shares[:, 1:2] * b[chosen] + shares[:, 2:] * c[chosen]

    def distance(self, points: Tensor) -> Tensor:
        return torch.from_numpy(self._tree.squared_distance(self.vertices, self.faces, _array(points))[0]).sqrt()

    def contains(self, points: Tensor) -> Tensor:
        """By winding number, which closes holes sensibly, joins overlapping parts and forgives a mesh inside out."""
        return torch.from_numpy(self._igl.fast_winding_number(self.vertices, self.faces, _array(points))).abs() > 0.5

    def signed_distance(self, points: Tensor) -> Tensor:
        # Neighbours take the same way through the trees, so asking cell by cell is three times as fast.
        cells = ((points - points.min()) * (64 / (points.max() - points.min() + 1e-9))).long()
        order = ((cells[:, 0] * 65 + cells[:, 1]) * 65 + cells[:, 2]).argsort().cpu()
        distances = self.distance(points[order]) * (1 - 2 * self.contains(points[order]).double())
        return distances.float()[order.argsort()]


def _array(points: Tensor) -> Any:
    return points.detach().cpu().double().contiguous().numpy()
