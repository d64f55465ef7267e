"""Marks that tell what each result of `visualize` is. Pixels and colours are floats from 0 to 1, or uint8."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Image:
    pixels: Tensor
    """(H, W), (C, H, W) with 1, 3 or 4 channels, or (N, C, H, W) for a grid."""


@dataclass(frozen=True)
class Video:
    frames: Tensor
    """(T, C, H, W), or (N, T, C, H, W) for a grid."""


@dataclass(frozen=True)
class Figure:
    figure: Any
    """A matplotlib figure."""


@dataclass(frozen=True)
class Mesh:
    vertices: Tensor
    """(V, 3)"""
    faces: Tensor | None = None
    """(F, 3) vertex indices; None for a point cloud."""
    colors: Tensor | None = None
    """(V, 3)"""


@dataclass(frozen=True)
class Text:
    text: str


Media = Image | Video | Figure | Mesh | Text
