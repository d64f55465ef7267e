"""A camera's smooth way through a list of viewpoints, at an even pace."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from accel_train.media import Viewpoint

SMOOTHING = 0.6
"""In the mean distance between two viewpoints. It takes out the shake of a hand."""


def along(viewpoints: Sequence[Viewpoint], frames: int) -> list[Viewpoint]:
    """A path that ends where it starts gives a video that loops."""
    poses = torch.stack([viewpoint.T_world_camera[:3].double().cpu() for viewpoint in viewpoints])
    if len(poses) < 2:
        return [viewpoints[0]] * frames
    is_loop = torch.allclose(poses[0], poses[-1], atol=1e-4 * viewpoints[0].distance)
    places = torch.cat([poses[:, :, 3], poses[:, :, 2] * viewpoints[0].distance], dim=1)  # turning is a way too
    if not is_loop:
        order = _order(places)
        poses, places = poses[order], places[order]
    marks = torch.cat([places.new_zeros(1), (places.diff(dim=0).norm(dim=1) + 1e-9).cumsum(0)])
    times = torch.linspace(0, 1, frames + is_loop, dtype=torch.float64)[:frames] * marks[-1]
    offsets = torch.linspace(-2, 2, 21, dtype=torch.float64)
    around = times[:, None] + offsets * (0 if is_loop else SMOOTHING * marks[-1] / len(marks))
    after = torch.searchsorted(marks, around).clamp(1, len(marks) - 1)
    shares = ((around - marks[after - 1]) / (marks[after] - marks[after - 1])).clamp(0, 1)
    between = torch.lerp(poses[after - 1], poses[after], shares[..., None, None])
    smooth = (between * (-(offsets**2) / 2).softmax(0)[:, None, None]).sum(1)
    left, _, right = torch.linalg.svd(smooth[:, :, :3])  # the nearest rotation
    result = torch.eye(4).repeat(frames, 1, 1)
    result[:, :3, :3], result[:, :3, 3] = left @ right, smooth[:, :, 3]
    return [dataclasses.replace(viewpoints[0], T_world_camera=pose) for pose in result]


def _order(places: Tensor) -> list[int]:
    """As they were taken; or always on to the nearest, if they jump about as the views of a synthetic scene do."""
    distances, order = torch.cdist(places, places), [0]
    while len(order) < len(places):
        order.append(int(distances[order[-1]].index_fill(0, torch.tensor(order), torch.inf).argmin()))
    is_much_shorter = 2 * distances[order[:-1], order[1:]].sum() < distances.diagonal(1).sum()
    return order if is_much_shorter else list(range(len(places)))
