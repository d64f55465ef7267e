"""Sets of frames from a recording: drawn and re-aimed for training, fixed for validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.multiview.geometry import pixel_rays
from accel_train.recipes.multiview.recordings import Recording
from accel_train.recipes.rotations import from_axis_angle

VAL_SHARE, VAL_FRAMES, VAL_STRIDE = 0.15, 4, 10
GAP = 15  # frames between training and validation that neither sees
REACH = 40  # frames from a set's first to any of its others


@dataclass(frozen=True)
class Frames:
    images: Tensor  # (B, S, 3, H, W), from 0 to 1
    depth: Tensor  # (B, S, H, W); 0 where there is none
    T_world_camera: Tensor  # (B, S, 4, 4)
    intrinsics: Tensor  # (B, S, 4)


def split_point(name: str, recording: Recording) -> int:
    """Where validation begins."""
    count, span = len(recording.rgb), VAL_STRIDE * (VAL_FRAMES - 1) + 1
    start = count - max(span, round(VAL_SHARE * count))
    if start - GAP < 2:
        raise UserError(f"The scene {name} has {count} frames. Training and validation need at least {span + GAP + 2}.")
    return start


def view(recording: Recording, frames: Tensor, size: tuple[int, int], turns: Tensor, zoom: Tensor) -> Frames:
    """The frames (B, S) as cameras in the same places would see them, turned by `turns` and zoomed in."""
    intrinsics = F.pad(recording.intrinsics[:2] * zoom[..., None], (0, 2), value=0.5)
    rays = pixel_rays(intrinsics, size[1], size[0]).flatten(2, 3) @ turns.transpose(-1, -2)
    rays = rays.view(-1, size[1], size[0], 3)
    forward = rays[..., 2:].clamp(min=1e-3)
    grid = 2 * (rays[..., :2] / forward * recording.intrinsics[:2] + recording.intrinsics[2:]) - 1
    images = F.grid_sample(recording.rgb[frames.flatten()].float(), grid, padding_mode="border", align_corners=False)
    depth = F.grid_sample(recording.depth[frames.flatten()][:, None].float(), grid, mode="nearest", align_corners=False)
    poses = recording.T_world_camera[frames]
    poses[..., :3, :3] = poses[..., :3, :3] @ turns
    depth = depth[:, 0] / forward[..., 0]
    return Frames(images.unflatten(0, frames.shape) / 255, depth.unflatten(0, frames.shape), poses, intrinsics)


def draw_frame_count(frames: tuple[int, int]) -> int:
    return int(torch.randint(frames[0], frames[1] + 1, ()))


class TrainingSets:
    """Sample i is frame i and some near it. How many is drawn once for the whole micro-batch."""

    def __init__(
        self, recording: Recording, count: int, size: tuple[int, int], frames: tuple[int, int], degrees: float
    ) -> None:
        self.recording, self.count, self.size, self.frames, self.degrees = recording, count, size, frames, degrees

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, indices: list[int]) -> Frames:
        return self.sets_of(indices, draw_frame_count(self.frames))

    def sets_of(self, indices: list[int], frame_count: int) -> Frames:
        others, first = frame_count - 1, torch.tensor(indices)[:, None]
        low, high = (first - REACH).clamp(min=0), (first + REACH + 1).clamp(max=self.count)
        frames = torch.cat([first, low + (torch.rand(len(first), others) * (high - low)).long()], dim=1)
        turns = from_axis_angle((torch.rand(*frames.shape, 3) * 2 - 1) * math.radians(self.degrees))
        zoom = 1 + self.degrees / 40 * torch.rand(len(first), 1).square().expand_as(frames)
        return view(self.recording, frames, self.size, turns, zoom)


def fixed_set(recording: Recording, frames: Tensor, size: tuple[int, int]) -> Frames:
    """One sample, as the cameras stood."""
    batch = view(recording, frames[None], size, torch.eye(3), torch.ones(1, len(frames)))
    return Frames(*(values[0] for values in vars(batch).values()))


class ValidationSets:
    """Sets that begin at the `firsts` of each recording, without those that have no depth at all."""

    def __init__(self, firsts: Sequence[tuple[Recording, range]], size: tuple[int, int]) -> None:
        self.size, self.steps = size, VAL_STRIDE * torch.arange(VAL_FRAMES)
        self.recordings = [recording for recording, _ in firsts]
        self.sets = torch.cat([self._sets_of(number, *pair) for number, pair in enumerate(firsts)])

    def _sets_of(self, number: int, recording: Recording, firsts: range) -> Tensor:
        """(N, 2): the recording's number, and the first frame. It reads as few depth maps as it can."""
        with_depth, kept = set[int](), []
        for first in firsts:
            frames = (first + self.steps).tolist()[::-1]
            if frames[0] >= len(recording.depth):
                break
            if with_depth.isdisjoint(frames):
                with_depth.update(islice((f for f in frames if recording.depth[torch.tensor([f])].any()), 1))
            if not with_depth.isdisjoint(frames):
                kept.append((number, first))
        return torch.tensor(kept, dtype=torch.long).view(-1, 2)

    def __len__(self) -> int:
        return len(self.sets)

    def __getitem__(self, index: int) -> Frames:
        number, first = self.sets[index].tolist()
        return fixed_set(self.recordings[number], first + self.steps, self.size)


def jitter_colors(images: Tensor, strength: float) -> Tensor:
    """Brightness, contrast, saturation and tint, for each frame on its own."""
    draws = torch.rand(3, *images.shape[:2], 1, 1, 1, device=images.device)
    brightness, contrast, saturation = 1 + strength * (draws * 2 - 1)
    tint = 1 + strength / 4 * (torch.rand(*images.shape[:3], 1, 1, device=images.device) * 2 - 1)
    images = torch.lerp(images.mean(2, keepdim=True), images, saturation)
    return (torch.lerp(images.mean((2, 3, 4), keepdim=True), images, contrast) * brightness * tint).clamp(0, 1)
