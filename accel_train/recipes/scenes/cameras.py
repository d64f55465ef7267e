"""Cameras with OpenCV's axes (x right, y down, z forward). The centre of the first pixel is (0.5, 0.5)."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

NO_DISTORTION = (0.0,) * 8
UNDISTORT_ROUNDS = 12


@dataclass(frozen=True)
class Camera:
    T_world_camera: Tensor  # (4, 4)
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = NO_DISTORTION
    """OpenCV's k1, k2, p1, p2, k3, k4, k5, k6; for a fisheye, its k1 to k4 and then zeros."""
    is_fisheye: bool = False

    def resized(self, width: int, height: int) -> "Camera":
        x, y = width / self.width, height / self.height
        return dataclasses.replace(
            self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y
        )

    @property
    def position(self) -> Tensor:
        return self.T_world_camera[:3, 3]

    def rays(self) -> tuple[Tensor, Tensor]:
        """Origins and unit directions of all pixels, row by row: (H * W, 3) each."""
        pixels = torch.arange(self.width * self.height, device=self.T_world_camera.device)
        return CameraTable([self]).rays(torch.zeros_like(pixels), pixels)

    def project(self, points_world: Tensor) -> tuple[Tensor, Tensor]:
        """Pixel coordinates (N, 2), and whether each point is in front of the camera and inside its image."""
        points = (points_world - self.position) @ self.T_world_camera[:3, :3]
        plane = points[:, :2] / points[:, 2:].clamp(min=1e-9)
        coefficients = plane.new_tensor([self.distortion])
        if self.is_fisheye:
            radius = plane.norm(dim=1, keepdim=True).clamp(min=1e-9)
            plane = plane / radius * radius.atan() * _fisheye_gain(radius.atan(), coefficients)
        elif any(self.distortion):
            gain, shift = _lens_terms(plane, coefficients)
            plane = plane * gain + shift
        pixels = plane * plane.new_tensor([self.fx, self.fy]) + plane.new_tensor([self.cx, self.cy])
        is_inside = ((pixels >= 0) & (pixels < pixels.new_tensor([self.width, self.height]))).all(1)
        return pixels, is_inside & (points[:, 2] > 0)


def look_at(position: Tensor, target: Tensor, up: Tensor, width: int, height: int, fov_x: float) -> Camera:
    """`fov_x` is in radians."""
    forward = F.normalize(target - position, dim=0)
    right = F.normalize(torch.linalg.cross(forward, up), dim=0)
    T_world_camera = torch.eye(4, device=position.device)
    T_world_camera[:3] = torch.stack([right, torch.linalg.cross(forward, right), forward, position], dim=1)
    focal = width / 2 / math.tan(fov_x / 2)
    return Camera(T_world_camera, width, height, focal, focal, width / 2, height / 2)


class CameraTable:
    """Many cameras as tensors, to make the rays of any mix of their pixels at once."""

    def __init__(self, cameras: Sequence[Camera]) -> None:
        self.poses = torch.stack([camera.T_world_camera[:3] for camera in cameras])
        self.intrinsics = self.poses.new_tensor([[c.fx, c.fy, c.cx, c.cy] for c in cameras])
        self.distortion = self.poses.new_tensor([camera.distortion for camera in cameras])
        self.widths = self.poses.new_tensor([camera.width for camera in cameras], dtype=torch.long)
        self.is_fisheye = self.poses.new_tensor([camera.is_fisheye for camera in cameras], dtype=torch.bool)
        self.has_distortion = any(any(camera.distortion) for camera in cameras)
        self.has_fisheye = any(camera.is_fisheye for camera in cameras)

    def rays(self, views: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """`pixels` count row by row within each view."""
        poses, intrinsics, widths = self.poses[views], self.intrinsics[views], self.widths[views]
        seen = (torch.stack([pixels % widths, pixels // widths], dim=1) + 0.5 - intrinsics[:, 2:]) / intrinsics[:, :2]
        plane, coefficients = seen, self.distortion[views]
        for _ in range(UNDISTORT_ROUNDS if self.has_distortion else 0):
            gain, shift = _lens_terms(plane, coefficients)
            plane = (seen - shift) / gain
        local = F.pad(plane, (0, 1), value=1.0)
        if self.has_fisheye:
            angle = radius = seen.norm(dim=1, keepdim=True).clamp(min=1e-9)
            for _ in range(UNDISTORT_ROUNDS):
                angle = radius / _fisheye_gain(angle, coefficients)
            on_sphere = torch.cat([seen / radius * angle.sin(), angle.cos()], dim=1)
            local = torch.where(self.is_fisheye[views, None], on_sphere, local)
        return poses[:, :, 3], F.normalize((poses[:, :, :3] * local[:, None]).sum(2), dim=1)


def _lens_terms(plane: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """A point of the image plane appears at `plane * gain + shift`."""
    (x, y), (k1, k2, p1, p2, k3, k4, k5, k6) = plane.unbind(1), coefficients.unbind(1)
    r2 = x * x + y * y
    gain = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
    shift = [2 * p1 * x * y + p2 * (r2 + 2 * x * x), p1 * (r2 + 2 * y * y) + 2 * p2 * x * y]
    return gain[:, None], torch.stack(shift, dim=1)


def _fisheye_gain(angle: Tensor, coefficients: Tensor) -> Tensor:
    k1, k2, k3, k4 = coefficients[:, :4, None].unbind(1)
    a2 = angle * angle
    return 1 + a2 * (k1 + a2 * (k2 + a2 * (k3 + a2 * k4)))
