"""Bundle adjustment of a set's cameras, on the predicted depth: each cell should land where its matches lie."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.recipes.constants import beside
from accel_train.recipes.multiview.geometry import pixel_rays
from accel_train.recipes.multiview.matching import CELL, Matches, match_pixels, of_pairs, ordered_pairs
from accel_train.recipes.rotations import from_axis_angle, rotate

ITERATIONS, POLISHING_ROUNDS = 12, 4
FIRST_SCALE, SHRINKING, LAST_SCALE = 0.3, 0.6, 0.01
"""The error, in radians, beyond which a match counts less and less. It shrinks with each iteration."""
INLIER_SCALE = 0.03
NEAREST, DAMPING = 0.05, 1e-3
LEAST_SUPPORT = 0.08
"""The share of their cells on which two frames must agree. Below it they do not overlap, and match by chance."""


class Cameras(NamedTuple):
    rotations: Tensor  # (B, S, 3, 3), camera to first camera
    positions: Tensor  # (B, S, 3)


def adjust(guess: Cameras, intrinsics: Tensor, depth: Tensor, images: Tensor, matches: Matches) -> Cameras:
    """From the `guess` or from cameras at rest, whichever explains the matches better. The first camera stays."""
    cells = F.avg_pool2d(depth, CELL)
    points = (pixel_rays(intrinsics, *cells.shape[2:]) * cells[..., None]).flatten(2, 3)
    at_rest = Cameras(guess.rotations[:, :1].expand_as(guess.rotations), torch.zeros_like(guess.positions))
    results = [_solve(start, intrinsics, points, matches) for start in (guess, at_rest)]
    supports = [_support(cameras, intrinsics, points, matches) for cameras in results]
    # Cameras at rest say nothing of a frame that no overlap ties to the others. There, the guess knows more.
    from_rest = (supports[1].sum(1) > supports[0].sum(1)) & _are_all_tied(supports[1] > LEAST_SUPPORT, depth.shape[1])
    overlaps = (torch.where(from_rest[:, None], supports[1], supports[0]) > LEAST_SUPPORT)[..., None]
    start = Cameras(*(_either(from_rest, rested, guessed) for rested, guessed in zip(results[1], guess, strict=True)))
    cameras = _solve(start, intrinsics, points, Matches(matches.places, matches.weights * overlaps))

    dense = (pixel_rays(intrinsics, *depth.shape[2:]) * depth[..., None]).flatten(2, 3)
    for _ in range(POLISHING_ROUNDS):
        seen = _transfer(cameras, dense)[1]
        flow = seen[..., :2] / seen[..., 2:].clamp(min=NEAREST) * _half_widths(intrinsics)
        closer = match_pixels(images, flow.unflatten(2, depth.shape[2:]))
        cameras = _solve(cameras, intrinsics, points, Matches(closer.places, closer.weights * overlaps))
    return cameras


def _either(is_first: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(is_first.view(-1, *[1] * (first.ndim - 1)), first, second)


def _are_all_tied(overlaps: Tensor, frames: int) -> Tensor:
    """(B,): whether chains of overlapping pairs lead from the first frame to every other."""
    firsts, seconds = F.one_hot(beside(overlaps, ordered_pairs(frames)), frames).float().unbind(1)
    links = firsts.T @ (overlaps[..., None] * seconds)
    reached = links + links.mT + torch.eye(frames, device=links.device)
    for _ in range(frames.bit_length()):
        reached = (reached @ reached).clamp(max=1)
    return (reached[:, 0] > 0).all(1)


def _half_widths(intrinsics: Tensor) -> Tensor:
    """(B, pairs, 1, 2): from slopes in each pair's second camera to places from -1 to 1."""
    return 2 * of_pairs(intrinsics)[1][..., None, :2]


def _transfer(cameras: Cameras, points: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's first frame's `points` (B, S, N, 3), in the set's frame and in the second camera's."""
    in_set = of_pairs(points @ cameras.rotations.mT + cameras.positions[:, :, None])[0]
    return in_set, (in_set - of_pairs(cameras.positions)[1][:, :, None]) @ of_pairs(cameras.rotations)[1]


def _support(cameras: Cameras, intrinsics: Tensor, points: Tensor, matches: Matches) -> Tensor:
    """(B, pairs): the share of cells whose match these cameras explain."""
    seen = _transfer(cameras, points)[1]
    errors = seen[..., :2] / seen[..., 2:].clamp(min=NEAREST) - matches.places / _half_widths(intrinsics)
    return (matches.weights / (1 + errors.square().sum(3) / INLIER_SCALE**2)).mean(2)


def _solve(cameras: Cameras, intrinsics: Tensor, points: Tensor, matches: Matches) -> Cameras:
    """Gauss-Newton under the Geman-McClure loss, in small turns and shifts of each camera in the set's frame."""
    (sets, frames), wanted = points.shape[:2], matches.places / _half_widths(intrinsics)
    # Moving a pair's second camera has the opposite effect of moving its first.
    firsts, seconds = F.one_hot(beside(points, ordered_pairs(frames)), frames).float().unbind(1)
    signs, damping = (firsts - seconds)[:, 1:], DAMPING * torch.eye(6 * (frames - 1), device=points.device)
    for iteration in range(ITERATIONS):
        in_set, seen = _transfer(cameras, points)
        depth, axes = seen[..., 2:].clamp(min=NEAREST), of_pairs(cameras.rotations)[1].mT[:, :, None]
        slopes = seen[..., :2] / depth
        by_shift = (axes[..., :2, :] - slopes[..., None] * axes[..., 2:, :]) / depth[..., None]  # (B, pairs, N, 2, 3)
        by_turn = torch.linalg.cross(in_set[..., None, :], by_shift)
        errors, scale = slopes - wanted, max(LAST_SCALE, FIRST_SCALE * SHRINKING**iteration)
        roots = matches.weights.sqrt() / (1 + errors.square().sum(3) / scale**2)
        rows = (torch.cat([by_turn, by_shift, errors[..., None]], dim=4) * roots[..., None, None]).flatten(2, 3)
        products = rows.mT @ rows  # (B, pairs, 7, 7)
        normal = torch.einsum("pi,pj,bpxy->bixjy", signs, signs, products[..., :6, :6]).reshape(sets, *damping.shape)
        slope = torch.einsum("pi,bpx->bix", signs, products[..., :6, 6]).flatten(1)
        steps = F.pad(torch.linalg.solve_ex(normal + damping, -slope)[0].view(sets, -1, 6), (0, 0, 1, 0))
        turns = from_axis_angle(steps[..., :3])
        cameras = Cameras(turns @ cameras.rotations, rotate(turns, cameras.positions) + steps[..., 3:])
    return cameras
