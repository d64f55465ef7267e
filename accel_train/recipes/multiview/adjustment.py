"""Bundle adjustment of a set's cameras and depth: each cell should land where its matches lie."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.recipes.constants import beside
from accel_train.recipes.multiview.geometry import pixel_rays
from accel_train.recipes.multiview.matching import CELL, Matches, match_pixels, of_pairs, ordered_pairs
from accel_train.recipes.rotations import from_axis_angle, rotate

FIRST_SCALES = tuple(max(0.03, 0.3 * 0.7**iteration) for iteration in range(10))
POLISHING_SCALES = (0.03,) * 10 + (0.015,) * 6
"""For each iteration, the error in radians beyond which a match counts less and less."""
INLIER_SCALE = 0.03
DEPTH_PRIOR = 0.0005
"""The weight of a cell's squared change of log depth, beside that of its matches' squared errors."""
NEAREST, DAMPING = 0.05, 1e-3
LEAST_SUPPORT = 0.08
"""The share of their cells on which two frames must agree. Below it they do not overlap, and match by chance."""


class Cameras(NamedTuple):
    rotations: Tensor  # (B, S, 3, 3), camera to first camera
    positions: Tensor  # (B, S, 3)


class _Estimate(NamedTuple):
    rotations: Tensor
    positions: Tensor
    log_stretch: Tensor  # (B, S, cells): of each cell's predicted depth


def adjust(
    guess: Cameras, intrinsics: Tensor, depth: Tensor, images: Tensor, matches: Matches
) -> tuple[Cameras, Tensor]:
    """From the `guess` or from cameras at rest, whichever explains the matches better. The first camera stays."""
    cells = F.avg_pool2d(depth, CELL)
    points = (pixel_rays(intrinsics, *cells.shape[2:]) * cells[..., None]).flatten(2, 3)

    def fitted(estimate: _Estimate, matches: Matches) -> _Estimate:
        for scale in FIRST_SCALES:
            estimate = _step(estimate, intrinsics, points, matches, scale, moves_depth=False)
        return estimate

    def stretched(estimate: _Estimate) -> Tensor:
        return depth * F.interpolate(estimate.log_stretch.view_as(cells), depth.shape[2:], mode="bilinear").exp()

    guessed = _Estimate(*guess, torch.zeros_like(points[..., 0]))
    at_rest = guessed._replace(
        rotations=guess.rotations[:, :1].expand_as(guess.rotations), positions=0 * guess.positions
    )
    results = [fitted(start, matches) for start in (guessed, at_rest)]
    supports = [_support(estimate, intrinsics, points, matches) for estimate in results]
    # Cameras at rest say nothing of a frame that no overlap ties to the others. There, the guess knows more.
    from_rest = (supports[1].sum(1) > supports[0].sum(1)) & _are_all_tied(supports[1] > LEAST_SUPPORT, depth.shape[1])
    overlaps = (_either(from_rest, supports[1], supports[0]) > LEAST_SUPPORT)[..., None]
    start = _Estimate(*(_either(from_rest, *values) for values in zip(results[1], guessed, strict=True)))
    estimate = fitted(start, Matches(matches.places, matches.weights * overlaps))

    rays = pixel_rays(intrinsics, *depth.shape[2:])
    for scale in POLISHING_SCALES:
        seen = _transfer(estimate, (rays * stretched(estimate)[..., None]).flatten(2, 3))[1]
        flow = seen[..., :2] / seen[..., 2:].clamp(min=NEAREST) * _half_widths(intrinsics)
        closer = match_pixels(images, flow.unflatten(2, depth.shape[2:]))
        closer = Matches(closer.places, closer.weights * overlaps, closer.whitening)
        for _ in range(2):
            estimate = _step(estimate, intrinsics, points, closer, scale, moves_depth=True)
    return Cameras(estimate.rotations, estimate.positions), stretched(estimate)


def _either(is_first: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(is_first.view(-1, *[1] * (first.ndim - 1)), first, second)


def _incidence(frames: int, like: Tensor) -> tuple[Tensor, ...]:
    """(pairs, S) twice: which is each pair's first frame, and which its second."""
    return torch.eye(frames, device=like.device)[beside(like, ordered_pairs(frames))].unbind(1)


def _are_all_tied(overlaps: Tensor, frames: int) -> Tensor:
    """(B,): whether chains of overlapping pairs lead from the first frame to every other."""
    firsts, seconds = _incidence(frames, overlaps)
    links = firsts.T @ (overlaps[..., None] * seconds)
    reached = links + links.mT + torch.eye(frames, device=links.device)
    for _ in range(frames.bit_length()):
        reached = (reached @ reached).clamp(max=1)
    return (reached[:, 0] > 0).all(1)


def _half_widths(intrinsics: Tensor) -> Tensor:
    """(B, pairs, 1, 2): from slopes in each pair's second camera to places from -1 to 1."""
    return 2 * of_pairs(intrinsics)[1][..., None, :2]


def _transfer(estimate: _Estimate, points: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's first frame's `points` (B, S, N, 3), in the set's frame and in the second camera's."""
    in_set = of_pairs(points @ estimate.rotations.mT + estimate.positions[:, :, None])[0]
    return in_set, (in_set - of_pairs(estimate.positions)[1][:, :, None]) @ of_pairs(estimate.rotations)[1]


def _support(estimate: _Estimate, intrinsics: Tensor, points: Tensor, matches: Matches) -> Tensor:
    """(B, pairs): the share of cells whose match these cameras explain."""
    seen = _transfer(estimate, points)[1]
    errors = seen[..., :2] / seen[..., 2:].clamp(min=NEAREST) - matches.places / _half_widths(intrinsics)
    return (matches.weights / (1 + errors.square().sum(3) / INLIER_SCALE**2)).mean(2)


def _step(
    estimate: _Estimate, intrinsics: Tensor, points: Tensor, matches: Matches, scale: float, moves_depth: bool
) -> _Estimate:
    """Of Gauss-Newton under the Geman-McClure loss: a small turn and shift of each camera, in the set's frame."""
    (sets, frames), (rotations, positions, log_stretch) = points.shape[:2], estimate
    in_set, seen = _transfer(estimate, points * log_stretch.exp()[..., None])
    depth, axes = seen[..., 2:].clamp(min=NEAREST), of_pairs(rotations)[1].mT[:, :, None]
    slopes = seen[..., :2] / depth
    by_shift = (axes[..., :2, :] - slopes[..., None] * axes[..., 2:, :]) / depth[..., None]  # (B, pairs, N, 2, 3)
    by_turn = torch.linalg.cross(in_set[..., None, :], by_shift)
    by_stretch = rotate(by_shift, in_set - of_pairs(positions)[0][:, :, None])
    errors = slopes - matches.places / _half_widths(intrinsics)
    rows = torch.cat([by_turn, by_shift, errors[..., None], by_stretch[..., None]], dim=4)
    rows = rows if matches.whitening is None else matches.whitening @ rows
    rows = rows * (matches.weights.sqrt() / (1 + rows[..., 6].square().sum(3) / scale**2))[..., None, None]

    # Moving a pair's second camera has the opposite effect of moving its first.
    firsts, seconds = _incidence(frames, points)
    signs, products = (firsts - seconds)[:, 1:], rows.flatten(2, 3).mT @ rows.flatten(2, 3)
    normal = torch.einsum("pi,pj,bpxy->bixjy", signs, signs, products[..., :6, :6]).flatten(3).flatten(1, 2)
    slope = torch.einsum("pi,bpx->bix", signs, products[..., :6, 6]).flatten(1)
    if moves_depth:  # the cells' depths are eliminated by Schur's complement
        with_stretch = (rows * rows[..., 7:]).sum(3).unflatten(1, (frames, frames - 1))
        own_signs = signs.unflatten(0, (frames, frames - 1))
        coupling = torch.einsum("spi,bspnx->bsnix", own_signs, with_stretch[..., :6]).flatten(3).flatten(1, 2)
        pull = (with_stretch[..., 6].sum(2) + DEPTH_PRIOR * log_stretch).flatten(1)
        stiffness = with_stretch[..., 7].sum(2).flatten(1) + DEPTH_PRIOR
        normal = normal - coupling.mT @ (coupling / stiffness[..., None])
        slope = slope - (coupling * (pull / stiffness)[..., None]).sum(1)
    steps = torch.linalg.solve_ex(normal + DAMPING * torch.eye(6 * (frames - 1), device=points.device), -slope)[0]
    if moves_depth:
        change = (pull + (coupling * steps[:, None]).sum(2)) / stiffness
        log_stretch = log_stretch - change.view_as(log_stretch).clamp(-0.2, 0.2)
    steps = F.pad(steps.view(sets, -1, 6), (0, 0, 1, 0))
    turns = from_axis_angle(steps[..., :3])
    return _Estimate(turns @ rotations, rotate(turns, positions) + steps[..., 3:], log_stretch)
