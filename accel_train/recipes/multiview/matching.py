"""Find each cell of one frame in the others: by learned features, and then to a fraction of a pixel by the images."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.recipes.constants import beside
from accel_train.recipes.multiview.data import Frames, jitter_colors
from accel_train.recipes.multiview.geometry import pixel_rays

CELL = 4
"""Pixels along a cell's side."""
SHARPNESS = 30.0
OUT_OF_VIEW = 0.6
"""The similarity that a cell's best match must beat."""
MOST_WARP = ((0.25, 0.25, 0.5), (0.35, 0.25, 0.5))
"""How far each entry of a training copy's affine map lies from the identity's."""
FLAT, DIFFERENT = 2e-5, 2e-4
"""Squared slopes and differences of a patch that are no more than noise."""


@dataclass(frozen=True)
class Matches:
    """For each of the `ordered_pairs`: where the first frame's cells lie in the second."""

    places: Tensor  # (B, pairs, cells, 2), from -1 to 1 across the image
    weights: Tensor  # (B, pairs, cells), from 0 to 1
    whitening: Tensor | None = None  # (B, pairs, cells, 2, 2): it shrinks an error along an edge, which says little


class Matcher(nn.Module):
    """A unit feature for each cell. It knows no position, so it cannot learn where a frame stands."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, width // 2), (width // 2, width)):
            layers += [nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.GroupNorm(4, outputs), nn.ReLU()]
        for reach in (1, 1, 2):
            layers += [nn.Conv2d(width, width, 3, padding=reach, dilation=reach), nn.GroupNorm(4, width), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, width, 1))

    def forward(self, images: Tensor) -> Tensor:
        """(B, S, cells, C) for images (B, S, 3, H, W)."""
        features = self.layers((images.flatten(0, 1) - 0.45) / 0.225).float()
        return F.normalize(features.flatten(2).mT, dim=2).unflatten(0, images.shape[:2])


def ordered_pairs(frames: int) -> list[tuple[int, int]]:
    return [(first, second) for first in range(frames) for second in range(frames) if first != second]


def of_pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    """From (B, S, ...) to (B, pairs, ...), for each pair's first frame and for its second."""
    firsts, seconds = beside(values, ordered_pairs(values.shape[1])).T
    return values.index_select(1, firsts), values.index_select(1, seconds)


def cell_centres(images: Tensor) -> Tensor:
    """(rows, columns, 2) from -1 to 1."""
    x, y = ((2 * torch.arange(n // CELL, device=images.device) + 1) * CELL / n - 1 for n in images.shape[:-3:-1])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)


def _log_chances(cells: Tensor, candidates: Tensor) -> Tensor:
    """(..., cells, candidates + 1). The last column stands for a cell that is out of view."""
    with torch.autocast(cells.device.type, enabled=False):
        return (SHARPNESS * F.pad(cells @ candidates.mT, (0, 1), value=OUT_OF_VIEW)).log_softmax(-1)


def _sample(maps: Tensor, places: Tensor) -> Tensor:
    return F.grid_sample(maps, places, padding_mode="border", align_corners=False)


def match_loss(matcher: nn.Module, batch: Frames, jitter: float) -> Tensor:
    """The cross-entropy of finding in each set's first frame the cells of its second, and those of a warped copy.

    The second frame shows real motion. The copy's truth is exact, also where depth and colour are not registered.
    """
    images, centres = batch.images[:, 0], cell_centres(batch.images)
    with torch.autocast(images.device.type, enabled=False):
        draws = torch.rand(len(images), 2, 3, device=images.device) * 2 - 1
        warp = torch.eye(2, 3, device=images.device) + draws * beside(images, MOST_WARP)
        grid = F.affine_grid(warp, list(images.shape), align_corners=False)
        # Beyond the image's edge, the copy shows what looks alike and matches nothing.
        copies = torch.where((grid.abs() < 1).all(3)[:, None], _sample(images, grid), images.flip(2, 3))
        of_second, has_depth = _true_places(batch)
        truth = torch.stack([of_second, F.pad(centres.flatten(0, 1), (0, 1), value=1.0) @ warp.mT], dim=1)
    # Each true place is shared among its four nearest cells. A gather's gradient would not repeat on a GPU.
    across = (1 - (truth[..., :1] - centres[0, :, 0]).abs() * centres.shape[1] / 2).relu()
    down = (1 - (truth[..., 1:] - centres[:, 0, 1]).abs() * centres.shape[0] / 2).relu()
    is_in_view = (truth.abs() < 1).all(3, keepdim=True)
    shares = F.normalize((down[..., None] * across[..., None, :]).flatten(3) * is_in_view, p=1, dim=3)
    features = matcher(torch.cat([batch.images[:, :2], jitter_colors(copies[:, None], jitter)], dim=1))
    losses = -(torch.cat([shares, 1 - is_in_view.float()], 3) * _log_chances(features[:, 1:], features[:, :1])).sum(3)
    return ((losses[:, 0] * has_depth).mean() + losses[:, 1].mean()) / 2


def _true_places(batch: Frames) -> tuple[Tensor, Tensor]:
    """Where the second frame's cells lie in the first (B, cells, 2), and which of them have depth."""
    depth, poses = batch.depth[:, 1:2], batch.T_world_camera
    measured = F.avg_pool2d((depth > 0).float(), CELL)[:, 0]
    cells = F.avg_pool2d(depth, CELL)[:, 0] / measured.clamp(min=1e-6)
    points = (pixel_rays(batch.intrinsics[:, 1], *cells.shape[1:]) * cells[..., None]).flatten(1, 2)
    seen = (points @ poses[:, 1, :3, :3].mT + (poses[:, 1] - poses[:, 0])[:, None, :3, 3]) @ poses[:, 0, :3, :3]
    return 2 * seen[..., :2] / seen[..., 2:].clamp(min=1e-6) * batch.intrinsics[:, :1, :2], measured.flatten(1) > 0


def match_features(features: Tensor, centres: Tensor) -> Matches:
    """The mean place and the chance of the 3×3 cells around each best match, if that one's own leads back."""
    pairs, places = ordered_pairs(features.shape[1]), centres.flatten(0, 1)
    is_near = ((places[:, None] - places).abs() * beside(places, centres.shape[1::-1]) < 3).all(2)
    found = []
    for cells, candidates in zip(*(side.unbind(1) for side in of_pairs(features)), strict=True):  # a pair at a time
        chances = _log_chances(cells, candidates)[..., :-1].exp()
        best = chances.argmax(2)
        chances = chances * is_near[best]
        found.append((best, chances.sum(2), chances @ places))
    best, chance, moment = (torch.stack(values, dim=1) for values in zip(*found, strict=True))
    back = best.index_select(1, beside(best, [pairs.index(pair[::-1]) for pair in pairs])).gather(2, best)
    leads_back = is_near[back, torch.arange(len(places), device=places.device)]
    return Matches(moment / chance.clamp(min=1e-12)[..., None], chance * leads_back)


def match_pixels(images: Tensor, flow: Tensor) -> Matches:
    """One Lucas-Kanade step per cell, from a guess `flow` (B, pairs, H, W, 2) of each pixel's place."""
    (sets, pairs, height, width, _), flow = flow.shape, flow.flatten(0, 1)
    # Without their local means, so that a change of exposure does not count.
    details = images - F.avg_pool2d(images.flatten(0, 1), 7, 1, 3, count_include_pad=False).view_as(images)
    first, second = (side.flatten(0, 1) for side in of_pairs(details))
    second, is_inside = _sample(second, flow), (flow.abs() < 1).all(3).float()
    (down, across), gap = torch.gradient((first + second) / 2, dim=(2, 3)), first - second

    def patch_mean(one: Tensor, other: Tensor) -> Tensor:
        return F.avg_pool2d((one * other).mean(1) * is_inside, CELL + 2, CELL, padding=1)

    xx, xy, yy = patch_mean(across, across) + FLAT, patch_mean(across, down), patch_mean(down, down) + FLAT
    along_x, along_y, determinant = patch_mean(across, gap), patch_mean(down, gap), xx * yy - xy**2
    shift = torch.stack([(yy * along_x - xy * along_y) / width, (xx * along_y - xy * along_x) / height], dim=3)
    places = _sample(flow.permute(0, 3, 1, 2), cell_centres(images) + 2 * shift / determinant[..., None])
    # The upper Cholesky factor of the patch's slopes, over their sum with what the patch leaves unexplained.
    total = xx + yy + patch_mean(gap, gap) + DIFFERENT
    factor = torch.stack([xx, xy, 0 * xx, determinant.clamp(min=0).sqrt()], dim=3) / (xx * total).sqrt()[..., None]
    weights = (F.avg_pool2d(is_inside, CELL) == 1).float().view(sets, pairs, -1)
    return Matches(places.flatten(2).mT.unflatten(0, (sets, pairs)), weights, factor.view(sets, pairs, -1, 2, 2))
