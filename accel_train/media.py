"""Marks that tell what each result of `visualize` is. Pixels and colours are floats from 0 to 1, or uint8."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Image:
    """A picture, or a grid of pictures."""

    pixels: Tensor
    """(H, W), (C, H, W) with 1, 3 or 4 channels, or (N, C, H, W) for a grid."""


@dataclass(frozen=True)
class Video:
    """A clip, or a grid of clips."""

    frames: Tensor
    """(T, C, H, W), or (N, T, C, H, W) for a grid."""


@dataclass(frozen=True)
class Figure:
    """A plot."""

    figure: Any
    """A matplotlib figure."""


@dataclass(frozen=True)
class Mesh:
    """A triangle mesh or a point cloud."""

    vertices: Tensor
    """(V, 3)"""
    faces: Tensor | None = None
    """(F, 3) vertex indices; None for a point cloud."""
    colors: Tensor | None = None
    """(V, 3)"""

    def save(self, path: str | Path) -> None:
        """Write it as binary PLY. Vertices that are float64 stay so."""
        Path(path).write_bytes(self._encode())

    def _encode(self) -> bytes:
        positions = on_host(self.vertices)
        kind, code = ("double", "<f8") if positions.dtype == torch.float64 else ("float", "<f4")
        layout: list[Any] = [("position", code, 3), *([("color", "u1", 3)] if self.colors is not None else [])]
        vertices = np.zeros(len(positions), layout)
        vertices["position"] = positions.double().numpy()
        header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
        header += [f"property {kind} {axis}" for axis in "xyz"]
        if self.colors is not None:
            vertices["color"] = to_bytes(self.colors).numpy()
            header += [f"property uchar {channel}" for channel in ("red", "green", "blue")]
        faces = np.zeros(0 if self.faces is None else len(self.faces), [("corners", "u1"), ("indices", "<i4", 3)])
        if self.faces is not None:
            faces["corners"], faces["indices"] = 3, on_host(self.faces).numpy()
            header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        return "\n".join([*header, "end_header\n"]).encode() + vertices.tobytes() + faces.tobytes()


@dataclass(frozen=True)
class Text:
    """A piece of text, such as a generated sample."""

    text: str


Media = Image | Video | Figure | Mesh | Text
"""Any of the things that `visualize` may return."""


@dataclass(frozen=True)
class Viewpoint:
    """A pinhole camera that a viewer wants a picture from. Its principal point is the picture's centre."""

    T_world_camera: Tensor
    """(4, 4), on the host, with OpenCV's axes: x right, y down, z forward."""
    width: int
    height: int
    fov_y: float
    """The vertical field of view, in radians."""
    distance: float = 1.0
    """To the point that it looks at, around which the viewer turns."""

    @property
    def focal_length(self) -> float:
        """In pixels."""
        return self.height / 2 / math.tan(self.fov_y / 2)


def on_host(values: Any) -> Tensor:
    return torch.as_tensor(values).detach().cpu()


def to_bytes(values: Any) -> Tensor:
    tensor = on_host(values)
    return tensor if tensor.dtype == torch.uint8 else (tensor.float().nan_to_num().clamp(0, 1) * 255).round().byte()
