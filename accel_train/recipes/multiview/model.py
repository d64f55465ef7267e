"""VGGT's shape: patch tokens, attention within and across frames in turn, a camera head and two dense heads."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train import UserError
from accel_train.recipes.constants import beside
from accel_train.recipes.hub import from_pretrained
from accel_train.recipes.multiview.adjustment import Cameras, adjust
from accel_train.recipes.multiview.geometry import Geometry, centred_intrinsics, from_first_camera, moved, pixel_rays
from accel_train.recipes.multiview.matching import Matcher, cell_centres, match_features
from accel_train.recipes.rotations import from_6d

PATCH, HEAD_WIDTH = 8, 32


@dataclass(frozen=True)
class Prediction(Geometry):
    depth_confidence: Tensor  # (B, S, H, W), above 1
    point_confidence: Tensor
    tracks: Tensor | None = None  # (B, S, H / 4, W / 4, 2): where each frame shows the first one's cells, in pixels
    track_confidence: Tensor | None = None  # (B, S, H / 4, W / 4), from 0 to 1


def convolutional_encoder(width: int) -> nn.Module:
    """Three halvings make a patch. From few frames, this learns far sooner than one linear map of the patch."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, width // 4), (width // 4, width // 2), (width // 2, width)):
        layers += [nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.GroupNorm(4, outputs), nn.GELU()]
    return nn.Sequential(*layers)


class PretrainedEncoder(nn.Module):
    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self.backbone = from_pretrained("AutoModel", name, "--task.encoder", "a DINOv2 model", dtype=torch.float32)
        self.project = nn.Linear(self.backbone.config.hidden_size, width)

    def forward(self, images: Tensor) -> Tensor:
        rows, columns, patch = images.shape[2] // PATCH, images.shape[3] // PATCH, self.backbone.config.patch_size
        resized = F.interpolate(images, (rows * patch, columns * patch), mode="bilinear")
        tokens = self.backbone(pixel_values=resized).last_hidden_state[:, -rows * columns :]
        return self.project(tokens).transpose(1, 2).unflatten(2, (rows, columns))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class DenseHead(nn.Module):
    """Each token, with its neighbours, gives its patch's pixels."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        last = nn.Conv2d(width, channels * PATCH**2, 1)
        nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)  # type: ignore[arg-type]
        self.layers = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, groups=4), nn.GELU(), last, nn.PixelShuffle(PATCH)
        )

    def forward(self, patches: Tensor) -> Tensor:
        return self.layers(patches).float().permute(0, 2, 3, 1)


class GeometryTransformer(nn.Module):
    def __init__(self, size: tuple[int, int], width: int, layers: int, encoder: str | None, has_matcher: bool) -> None:
        super().__init__()
        self.size = size
        self.encoder = PretrainedEncoder(encoder, width) if encoder else convolutional_encoder(width)
        self.places = nn.Parameter(0.3 * torch.randn(size[0] * size[1] // PATCH**2, width))
        self.camera_tokens = nn.Parameter(0.3 * torch.randn(2, 1, width))  # for the first frame, and for all others
        self.blocks, self.norm = nn.ModuleList(Block(width) for _ in range(2 * layers)), nn.LayerNorm(width)
        last = nn.Linear(width, 11)
        nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)
        self.camera_head = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), last)
        self.depth_head, self.point_head = DenseHead(width, 2), DenseHead(width, 4)
        self.matcher = Matcher() if has_matcher else None

    def forward(self, images: Tensor) -> Prediction:
        """For sets (B, S, 3, H, W) of any number of frames, from 0 to 1, of the model's `size`.

        In evaluation mode, it also tracks, and adjusts the cameras and the depth to the matches.
        """
        sets, frames, _, height, width = images.shape
        patches = self.encoder((images.flatten(0, 1) - 0.45) / 0.225).flatten(2).transpose(1, 2) + self.places
        cameras = torch.cat([self.camera_tokens[:1], self.camera_tokens[1:].expand(frames - 1, -1, -1)])
        x = torch.cat([cameras.repeat(sets, 1, 1), patches], dim=1)
        for number, block in enumerate(self.blocks):
            x = block(x.reshape(sets, -1, x.shape[2])).view_as(x) if number % 2 else block(x)
        x = self.norm(x)
        camera = self.camera_head(torch.cat([x[:, 0], x[:, 1:].mean(1)], dim=1)).float().view(sets, frames, -1)
        grid = x[:, 1:].transpose(1, 2).unflatten(2, (height // PATCH, width // PATCH))
        dense, local = (head(grid).unflatten(0, (sets, frames)) for head in (self.depth_head, self.point_head))

        with torch.autocast(images.device.type, enabled=False):
            # Poses come in a frame of the model's own choosing, and only then move into the first camera's.
            turns = from_6d(camera[..., :6] + beside(camera, [1, 0, 0, 0, 1, 0]))
            (rotations, positions), fov = from_first_camera(turns, camera[..., 6:9]), 2 * camera[..., 9:].sigmoid()
            depth, poses, tracks = dense[..., 0].clamp(-8, 8).exp(), Cameras(rotations, positions), list[Tensor]()
            if self.matcher is not None and not self.training:
                poses, depth, *tracks = self._match(images.float(), poses, centred_intrinsics(fov), depth)
            points = pixel_rays(centred_intrinsics(fov), height, width) * depth[..., None] + 0.1 * local[..., :3]
            confidences = (1 + values[..., -1].clamp(max=8).exp() for values in (dense, local))
            return Prediction(*poses, fov, depth, moved(points, *poses), *confidences, *tracks)

    def _match(self, images: Tensor, guess: Cameras, intrinsics: Tensor, depth: Tensor) -> tuple[Any, ...]:
        """The adjusted cameras and depth, the tracks and their confidence."""
        assert self.matcher is not None
        if torch.is_grad_enabled() and images.requires_grad:
            raise UserError("Adjusted cameras give the images no gradient. Call model.train() for the camera head's.")
        (sets, frames), centres = images.shape[:2], cell_centres(images)
        places, confidence = centres.expand(sets, 1, -1, -1, -1), centres.new_ones(sets, 1, *centres.shape[:2])
        if frames > 1:
            with torch.no_grad():
                matches = match_features(self.matcher(images), centres)
                guess, depth = adjust(guess, intrinsics, depth, images, matches)
            places = torch.cat([places, matches.places[:, : frames - 1].unflatten(2, centres.shape[:2])], dim=1)
            confidence = torch.cat(
                [confidence, matches.weights[:, : frames - 1].unflatten(2, centres.shape[:2])], dim=1
            )
        return guess, depth, (places + 1) / 2 * beside(places, self.size), confidence
