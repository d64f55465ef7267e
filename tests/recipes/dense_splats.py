"""Kerbl et al.'s formulas for every splat at every pixel, in float64. They share no code with the recipe."""

import numpy as np
import torch
from scipy.special import sph_harm_y


def _harmonics(directions):
    """Degrees 0 to 3, from the complex harmonics, with the Condon-Shortley phase."""
    x, y, z = torch.nn.functional.normalize(directions.detach(), dim=1).numpy().T
    polar, azimuth = np.arccos(z.clip(-1, 1)), np.arctan2(y, x)
    values = {(n, m): sph_harm_y(n, abs(m), polar, azimuth) for n in range(4) for m in range(-n, n + 1)}
    real = [(value.imag if m < 0 else value.real) * (2**0.5 if m else 1) for (_, m), value in values.items()]
    return torch.from_numpy(np.stack(real, axis=1))


def harmonics(directions):
    """With a gradient by central differences, since SciPy gives none."""
    slopes = [
        (_harmonics(directions + step) - _harmonics(directions - step)) / 2e-6 for step in torch.eye(3).double() * 1e-6
    ]
    return _harmonics(directions) + (torch.stack(slopes, dim=2) * (directions - directions.detach())[:, None]).sum(2)


def rotation_matrices(quaternions):
    unit = quaternions / quaternions.norm(dim=1, keepdim=True)
    cross = torch.linalg.cross(torch.eye(3).double()[None], unit[:, None, 1:])
    return torch.eye(3) + 2 * unit[:, 0, None, None] * cross + 2 * cross @ cross


def dense_render(
    means,
    log_scales,
    rotations,
    opacity_logits,
    coefficients,
    camera,
    near=0.04,
    offsets=None,
    is_antialiased=False,
    channels=None,
):
    """(4 + C, H, W): colours on black, the light that passes, and `channels` (N, C) blended like colours.

    `offsets` (N, H, W, 2) move each centre, per pixel. Antialiasing is Yu et al.'s 2D Mip filter.
    """
    pose = camera.T_world_camera.double()
    points = (means - pose[:3, 3]) @ pose[:3, :3]
    order = points[:, 2].argsort(stable=True)
    order = order[points[order, 2] > near]
    x, y, z = points[order].T
    held_x = (x / z).clamp(
        (-camera.cx - 0.15 * camera.width) / camera.fx, (1.15 * camera.width - camera.cx) / camera.fx
    )
    held_y = (y / z).clamp(
        (-camera.cy - 0.15 * camera.height) / camera.fy, (1.15 * camera.height - camera.cy) / camera.fy
    )
    entries = [camera.fx / z, 0 * z, -camera.fx * held_x / z, 0 * z, camera.fy / z, -camera.fy * held_y / z]
    jacobian = torch.stack(entries, dim=1).view(-1, 2, 3)
    factor = jacobian @ pose[:3, :3].T @ rotation_matrices(rotations[order]) @ log_scales[order].exp().diag_embed()
    inverse = (factor @ factor.mT + (0.1 if is_antialiased else 0.3) * torch.eye(2)).inverse()
    opacity = opacity_logits[order].sigmoid()
    if is_antialiased:
        opacity = opacity * (factor @ factor.mT @ inverse).det().sqrt()

    pixels = (
        torch.stack(torch.meshgrid(torch.arange(camera.width), torch.arange(camera.height), indexing="xy"), 2) + 0.5
    )
    centers = torch.stack([camera.fx * x / z + camera.cx, camera.fy * y / z + camera.cy], dim=1)[:, None, None]
    gaps = pixels - (centers if offsets is None else centers + offsets[order])
    falloff = (-0.5 * torch.einsum("nhwi,nij,nhwj->nhw", gaps, inverse, gaps)).exp()
    alpha = (opacity[:, None, None] * falloff).clamp(max=0.99)
    alpha = alpha * (alpha > 1 / 255)

    def light_before(alpha):
        return torch.cat([alpha.new_ones(1, *alpha.shape[1:]), 1 - alpha]).cumprod(0)

    alpha = alpha * (light_before(alpha)[:-1] > 1e-3)
    light = light_before(alpha)
    basis = harmonics(means[order].detach() - pose[:3, 3])[:, : coefficients.shape[1]]
    colors = (0.5 + (basis[..., None] * coefficients[order]).sum(1)).clamp(min=0)
    values = colors if channels is None else torch.cat([colors, channels[order]], dim=1)
    blended = torch.einsum("nhw,nc->chw", alpha * light[:-1], values)
    return torch.cat([blended[:3], light[-1:], blended[3:]])


def random_scene(count=300, seed=0, width=45, height=37):
    """Splats of all sizes and opacities: some behind the camera, some beside its picture."""
    from accel_train.recipes.scenes.cameras import Camera, look_at
    from accel_train.recipes.splat.projection import Gaussians

    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(count, *shape, generator=generator)

    splats = Gaussians(
        0.6 * normal(3), normal(3) * 0.8 - 3, normal(4), 3 * normal() + 1, normal(3), 0.3 * normal(15, 3)
    )
    pose = look_at(torch.tensor([0.9, -0.5, 0.4]), torch.zeros(3), torch.tensor([0.0, 0, 1]), 1, 1, 1).T_world_camera
    return splats, Camera(pose, width, height, 41.0, 38.0, 0.45 * width, 0.55 * height)


def learnable(camera, dtype):
    """The camera with a pose and intrinsics that need gradients, and those two."""
    pose = camera.T_world_camera.to(dtype).clone().requires_grad_()
    lens = torch.tensor([camera.fx, camera.fy, camera.cx, camera.cy], dtype=dtype, requires_grad=True)
    return type(camera)(pose, camera.width, camera.height, *lens), [pose, lens]


def assert_like_dense(render, splats, camera, used=15, is_antialiased=False):
    """`render(splats, camera, used, is_antialiased)` gives the footprints and the picture."""
    weights = torch.randn(4, camera.height, camera.width, generator=torch.Generator().manual_seed(1))
    exact = splats._make(values.double().requires_grad_() for values in splats)
    offsets = torch.zeros(len(splats.means), camera.height, camera.width, 2, dtype=torch.float64, requires_grad=True)
    coefficients = torch.cat([exact.colors[:, None], exact.harmonics[:, :used]], dim=1)
    learnt, numbers = learnable(camera, torch.float64)
    expected = dense_render(*exact[:4], coefficients, learnt, offsets=offsets, is_antialiased=is_antialiased)
    *gradients, at_offsets = torch.autograd.grad((expected * weights).sum(), [*exact, *numbers, offsets])
    assert expected[3].min() < 1e-3, "some pixels must be finished early"

    own = splats._make(values.clone().requires_grad_() for values in splats)
    learnt, numbers = learnable(camera, torch.float32)
    footprints, image = render(own, learnt, used, is_antialiased)
    *found, at_footprints = torch.autograd.grad((image.cpu() * weights).sum(), [*own, *numbers, footprints])
    torch.testing.assert_close(image.cpu().double(), expected, atol=1e-4, rtol=0)
    pairs = zip([*found, at_footprints[:, 9].cpu()], [*gradients, at_offsets.abs().sum((1, 2, 3))], strict=True)
    for name, (gradient, truth) in zip([*splats._fields, "pose", "intrinsics", "pull"], pairs, strict=True):
        assert (gradient - truth).norm() <= 2e-4 * truth.norm(), name
