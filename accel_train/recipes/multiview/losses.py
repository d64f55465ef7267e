"""VGGT's loss terms. A depth of 0 marks a pixel without a measurement."""

import torch
from torch import Tensor

from accel_train.recipes.multiview.geometry import Geometry
from accel_train.recipes.multiview.model import Prediction

CONFIDENCE_PRICE = 0.2  # of the logarithm, without which every confidence would sink to its floor


def _valid_pairs(is_valid: Tensor) -> tuple[Tensor, Tensor]:
    return is_valid[..., 1:] & is_valid[..., :-1], is_valid[..., 1:, :] & is_valid[..., :-1, :]


def count_terms(depth: Tensor) -> dict[str, Tensor]:
    pixels, pairs = (depth > 0).sum(), torch.stack([mask.sum() for mask in _valid_pairs(depth > 0)]).sum()
    return {
        "camera": torch.tensor(depth.shape[0] * depth.shape[1]),
        "depth": pixels,
        "points": pixels,
        "depth_gradient": pairs,
    }


def loss_terms(found: Prediction, truth: Geometry) -> dict[str, Tensor]:
    is_valid, counts, gaps = truth.depth > 0, count_terms(truth.depth), found.depth - truth.depth

    def confident(errors: Tensor, confidence: Tensor) -> Tensor:
        return ((confidence * errors - CONFIDENCE_PRICE * confidence.log()) * is_valid).sum() / counts["depth"]

    across, down = _valid_pairs(is_valid)
    steps = (gaps.diff(dim=-1).abs() * across).sum() + (gaps.diff(dim=-2).abs() * down).sum()
    parts = [(found.rotations - truth.rotations).flatten(2), found.positions - truth.positions, found.fov - truth.fov]
    return {
        "camera": sum(part.abs().mean() for part in parts) + parts[0].abs().mean(),  # rotation counts twice
        "depth": confident(gaps.abs(), found.depth_confidence),
        "depth_gradient": steps / counts["depth_gradient"],
        "points": confident((found.points - truth.points).norm(dim=-1), found.point_confidence),
    }
