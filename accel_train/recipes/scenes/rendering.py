"""What a field shows along rays, and whole images of it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from accel_train.recipes.scenes.cameras import Camera

CHUNK_RAYS = 4096
WHITE = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Rendering:
    rgb: Tensor  # (..., 3), on the background
    opacity: Tensor  # (...)
    depth: Tensor  # (...), along the ray, in the scene's units
    normals: Tensor | None = None  # (..., 3), in the scene's axes
    penalties: dict[str, Tensor] = field(default_factory=dict)
    """While training: loss terms of the samples, as means over the rays."""


def gradients_if_asked(model: nn.Module, camera: Camera) -> AbstractContextManager[object]:
    """A whole picture has gradients in training, or for its camera. Otherwise they would only fill the memory."""
    return torch.set_grad_enabled(torch.is_grad_enabled() and (model.training or camera.needs_gradient))


def render_image(model: nn.Module, camera: Camera, background: Tensor) -> Rendering:
    """(H, W, ...), a chunk of rays at a time, on the device of `background`."""
    origins, directions = (values.to(background.device).split(CHUNK_RAYS) for values in camera.rays())
    with gradients_if_asked(model, camera):
        parts = [model(*chunk, background) for chunk in zip(origins, directions, strict=True)]

    def joined(name: str) -> Tensor:
        return torch.cat([getattr(part, name) for part in parts]).float().unflatten(0, (camera.height, camera.width))

    return Rendering(
        joined("rgb"), joined("opacity"), joined("depth"), None if parts[0].normals is None else joined("normals")
    )
