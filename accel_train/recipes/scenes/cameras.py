"""Cameras with OpenCV's axes (x right, y down, z forward). The centre of the first pixel is (0.5, 0.5)."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import UserError, Viewpoint
from accel_train.recipes.constants import beside
from accel_train.recipes.rotations import from_axis_angle, rotate
from accel_train.recipes.scenes import lenses

NO_DISTORTION = (0.0,) * 8


@dataclass(frozen=True)
class Camera:
    """Its pose, focal lengths and centre may be tensors that need a gradient."""

    T_world_camera: Tensor  # (4, 4)
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = NO_DISTORTION
    """OpenCV's k1, k2, p1, p2, k3, k4, k5, k6, and maybe nerfstudio's factor of r⁸. A fisheye's k1 to k4."""
    is_fisheye: bool = False

    def __post_init__(self) -> None:
        if any(map(_needs_gradient, self.distortion)):
            raise UserError("A camera's distortion gets no gradient. Detach it, and learn the pose, fx, fy, cx or cy.")

    @property
    def needs_gradient(self) -> bool:
        return any(map(_needs_gradient, (self.T_world_camera, self.fx, self.fy, self.cx, self.cy)))

    def intrinsics(self, dtype: torch.dtype) -> Tensor:
        """fx, fy, cx and cy, beside the pose."""
        values = self.fx, self.fy, self.cx, self.cy
        if not any(isinstance(value, Tensor) for value in values):  # in one copy to the device
            return beside(self.T_world_camera, torch.tensor(values, dtype=dtype))
        return torch.stack([beside(self.T_world_camera, torch.as_tensor(v, dtype=dtype)).reshape(()) for v in values])

    def moved(self, correction: Tensor) -> "Camera":
        """Turned about its centre by the rotation vector `correction[:3]`, and shifted by `[3:]`, in world axes."""
        pose = beside(correction, self.T_world_camera)
        position, axes = moved_rays(pose[:3, 3], pose[:3, :3].T, correction)
        upper_rows = torch.cat([axes.T, position[:, None]], dim=1)
        return dataclasses.replace(self, T_world_camera=torch.cat([upper_rows, pose[3:]]))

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

    @property
    def has_lens(self) -> bool:
        """Whether it is more than a pinhole."""
        return self.is_fisheye or any(self.distortion)

    @property
    def coefficients(self) -> tuple[float, ...]:
        return lenses.coefficients_of(self.distortion, self.is_fisheye)

    def project(self, points_world: Tensor) -> tuple[Tensor, Tensor]:
        """Pixel coordinates (N, 2), and whether each point is in front of the camera and inside its image."""
        points = (points_world - self.position) @ self.T_world_camera[:3, :3]
        plane, is_ahead = points[:, :2] / points[:, 2:].clamp(min=1e-9), points[:, 2] > 0
        if self.is_fisheye:
            across = points[:, :2].norm(dim=1, keepdim=True).clamp(min=1e-9)
            plane, is_ahead = points[:, :2] / across * torch.atan2(across, points[:, 2:]), torch.ones_like(is_ahead)
        if self.has_lens:
            is_ahead &= plane.norm(dim=1) <= lenses.reach_of(self.coefficients, self.is_fisheye)[0]
            plane = lenses.distort(plane, plane.new_tensor([self.coefficients]))
        focal, center = self.intrinsics(plane.dtype).split(2)
        pixels = plane * focal + center
        is_inside = ((pixels >= 0) & (pixels < pixels.new_tensor([self.width, self.height]))).all(1)
        return pixels, is_inside & is_ahead

    def pixels_with_rays(self) -> Tensor | None:
        """(H, W), or None for all. A model fitted to the middle of a wide lens may reach no corner of its image."""
        reach = lenses.reach_of(self.coefficients, self.is_fisheye)[1] if self.has_lens else math.inf
        x, y = (
            (torch.arange(self.width) + 0.5 - self.cx) / self.fx,
            (torch.arange(self.height) + 0.5 - self.cy) / self.fy,
        )
        return None if math.hypot(x.abs().max(), y.abs().max()) < reach else torch.hypot(x, y[:, None]) < reach


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def moved_rays(origins: Tensor, directions: Tensor, corrections: Tensor) -> tuple[Tensor, Tensor]:
    """The rays of cameras after `Camera.moved`, for `corrections` (..., 6)."""
    with torch.autocast(corrections.device.type, enabled=False):  # in 16 bits, a rotation is off by a pixel
        return origins + corrections[..., 3:], rotate(from_axis_angle(corrections[..., :3]), directions)


def look_at(position: Tensor, target: Tensor, up: Tensor, width: int, height: int, fov_x: float) -> Camera:
    """`fov_x` is in radians."""
    forward = F.normalize(target - position, dim=0)
    right = F.normalize(torch.linalg.cross(forward, up), dim=0)
    T_world_camera = torch.eye(4, device=position.device)
    T_world_camera[:3] = torch.stack([right, torch.linalg.cross(forward, right), forward, position], dim=1)
    focal = width / 2 / math.tan(fov_x / 2)
    return Camera(T_world_camera, width, height, focal, focal, width / 2, height / 2)


def camera_at(viewpoint: Viewpoint) -> Camera:
    width, height, focal = viewpoint.width, viewpoint.height, viewpoint.focal_length
    return Camera(viewpoint.T_world_camera, width, height, focal, focal, width / 2, height / 2)


class CameraTable:
    """Many cameras as tensors, to make the rays of any mix of their pixels at once."""

    def __init__(self, cameras: Sequence[Camera]) -> None:
        self.poses = torch.stack([camera.T_world_camera[:3] for camera in cameras])
        self.intrinsics = torch.stack([camera.intrinsics(self.poses.dtype) for camera in cameras])
        self.coefficients = self.poses.new_tensor([camera.coefficients for camera in cameras])
        self.reach = self.poses.new_tensor([lenses.reach_of(c.coefficients, c.is_fisheye)[0] for c in cameras])
        self.widths = self.poses.new_tensor([camera.width for camera in cameras], dtype=torch.long)
        self.is_fisheye = self.poses.new_tensor([camera.is_fisheye for camera in cameras], dtype=torch.bool)
        self.has_distortion = any(any(camera.distortion) for camera in cameras)
        self.has_fisheye = any(camera.is_fisheye for camera in cameras)

    def rays(self, views: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """`pixels` count row by row within each view."""
        poses, intrinsics, widths = self.poses[views], self.intrinsics[views], self.widths[views]
        seen = (torch.stack([pixels % widths, pixels // widths], dim=1) + 0.5 - intrinsics[:, 2:]) / intrinsics[:, :2]
        plane = lenses.undistort(seen, self.coefficients[views], self.reach[views]) if self.has_distortion else seen
        local = F.pad(plane, (0, 1), value=1.0)
        if self.has_fisheye:
            angle = plane.norm(dim=1, keepdim=True).clamp(min=1e-9)
            on_sphere = torch.cat([plane / angle * angle.sin(), angle.cos()], dim=1)
            local = torch.where(self.is_fisheye[views, None], on_sphere, local)
        return poses[:, :, 3], F.normalize((poses[:, :, :3] * local[:, None]).sum(2), dim=1)
