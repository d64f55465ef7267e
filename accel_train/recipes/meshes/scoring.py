"""How well a mesh fits a true surface, which is a mesh or, as DTU and Tanks and Temples give it, a point cloud."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from accel_train import Mesh, import_extra
from accel_train.recipes.meshes.solid import Solid

CHAMFER_POINTS = 20_000


class Cloud:
    """Answers like a `Solid`."""

    def __init__(self, points: Tensor) -> None:
        self.points = points.double()

    @cached_property
    def _tree(self) -> Any:
        return import_extra("scipy.spatial", "mesh", "Measuring a point cloud").KDTree(self.points.numpy())

    def surface_points(self, count: int) -> Tensor:
        return self.points[torch.randint(len(self.points), (count,))] if count < len(self.points) else self.points

    def distance(self, points: Tensor) -> Tensor:
        return torch.from_numpy(self._tree.query(points.numpy())[0])


def chamfer(found: Mesh, truth: Solid | Cloud) -> float:
    """The mean of the two mean distances from points on one surface to the other surface. NaN without a surface."""
    return surface_scores(found, truth, threshold=0)["chamfer"]


def surface_scores(found: Mesh, truth: Solid | Cloud, threshold: float) -> dict[str, float]:
    """The chamfer distance, and Knapitsch et al.'s precision, recall and F-score within `threshold`."""
    if not len(found.vertices):
        return {"chamfer": float("nan"), "precision": 0.0, "recall": 0.0, "fscore": 0.0}
    solid = Solid(found)
    to_truth = truth.distance(solid.surface_points(CHAMFER_POINTS))
    to_found = solid.distance(truth.surface_points(CHAMFER_POINTS))
    precision, recall = (float((distances < threshold).double().mean()) for distances in (to_truth, to_found))
    return {
        "chamfer": (float(to_truth.mean()) + float(to_found.mean())) / 2,
        "precision": precision,
        "recall": recall,
        "fscore": 2 * precision * recall / (precision + recall) if precision + recall else 0.0,
    }
