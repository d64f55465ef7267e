"""From splats to their footprints and back, one splat at a time: `splat.projection` without its large temporaries."""

import math
from typing import Any

import numpy as np
import torch
from numba import literal_unroll
from torch import Tensor
from torch.autograd.function import once_differentiable

from accel_train.recipes.splat.conventions import (
    BLUR,
    COLUMNS,
    CONSTANT_HARMONIC,
    DEPTH,
    LEAST_ALPHA,
    LEAST_DETERMINANT,
    LOG_OPACITY,
    MARGIN,
    NEAR,
    PIXEL_BLUR,
    PULL,
    RED,
    XX,
    XY,
    YY,
    X,
    Y,
    harmonics_at,
)
from accel_train.recipes.splat.cpu.threads import Array, as_array, in_parallel, inlined, kernel, parallel_kernel, prange

Vector = tuple[float, float, float]
Matrix = tuple[Vector, Vector, Vector]
LOG_LEAST_ALPHA, BLOCK = math.log(LEAST_ALPHA), 1024
_harmonics_at = inlined(harmonics_at)


class Project(torch.autograd.Function):
    """Footprints (V, N, 10) for V cameras, each as the rows that `_camera` reads. One call reads the splats once."""

    @staticmethod
    def forward(context: Any, cameras: Tensor, used: int, is_antialiased: bool, *splats: Tensor) -> Tensor:
        footprints = torch.empty(len(cameras), len(splats[0]), len(COLUMNS), dtype=torch.float32)
        context.arguments = cameras.detach().numpy(), used, is_antialiased
        in_parallel(_project_all, *context.arguments, tuple(map(as_array, splats)), footprints.numpy())
        context.save_for_backward(footprints, *splats)
        return footprints

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        footprints, *splats = context.saved_tensors
        results = [torch.empty(tensor.shape, dtype=torch.float32) for tensor in splats]
        # Each block of splats has its own sum for each camera, so that the threads do not change the order of adding.
        blocks = math.ceil(len(splats[0]) / BLOCK) if context.needs_input_grad[0] else 0
        to_cameras = np.zeros((len(footprints), blocks, 6, 3))
        arrays = as_array(footprints), as_array(gradient), tuple(map(as_array, results)), to_cameras
        in_parallel(_project_backward_all, *context.arguments, tuple(map(as_array, splats)), *arrays)
        return torch.from_numpy(to_cameras.sum(1)) if blocks else None, None, None, *results


@inlined
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _each(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inlined
def _mix(s: float, a: Vector, t: float, b: Vector) -> Vector:
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]


@inlined
def _times(matrix: Matrix, a: Vector) -> Vector:
    return _dot(matrix[0], a), _dot(matrix[1], a), _dot(matrix[2], a)


@inlined
def _transposed_times(matrix: Matrix, a: Vector) -> Vector:
    return _mix(1.0, _mix(a[0], matrix[0], a[1], matrix[1]), a[2], matrix[2])


@inlined
def _camera(numbers: Array) -> Any:
    """Its three axes in the world, its position, and the focal length, centre and size along x and along y."""
    axes = _row(numbers, 0), _row(numbers, 1), _row(numbers, 2)
    return axes, _row(numbers, 3), (_row(numbers, 4), _row(numbers, 5))


@inlined
def _row(numbers: Array, n: int) -> Vector:
    return numbers[n, 0], numbers[n, 1], numbers[n, 2]


@inlined
def _offset(camera: Any, means: Array, n: int) -> Vector:
    return means[n, 0] - camera[1][0], means[n, 1] - camera[1][1], means[n, 2] - camera[1][2]


@inlined
def _unit_quaternion(rotations: Array, n: int) -> tuple[float, float, float, float, float]:
    """With one over the length that it had."""
    w, x, y, z = rotations[n, 0], rotations[n, 1], rotations[n, 2], rotations[n, 3]
    shrink = 1 / max(math.sqrt(np.float64(w * w + x * x + y * y + z * z)), 1e-12)
    return w * shrink, x * shrink, y * shrink, z * shrink, shrink


@inlined
def _rotation(w: float, x: float, y: float, z: float) -> Matrix:
    return (
        (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    )


@inlined
def _scales(log_scales: Array, n: int) -> Vector:
    return (
        np.float64(math.exp(log_scales[n, 0])),
        np.float64(math.exp(log_scales[n, 1])),
        np.float64(math.exp(log_scales[n, 2])),
    )


@inlined
def _slope(along: float, depth: float, lens: Vector) -> tuple[float, bool]:
    """Of the line of sight, held within the margin, and whether it lies within. `lens`: focal length, centre, size."""
    focal, center, size = lens
    low, high, slope = -(center + MARGIN * size) / focal, (size - center + MARGIN * size) / focal, along / depth
    return min(max(slope, low), high), low <= slope <= high


@inlined
def _jacobian(camera: Any, point: Vector, axis: int) -> Vector:
    """How one pixel coordinate changes with the position in the world."""
    gain = camera[2][axis][0] / point[2]
    return _mix(gain, camera[0][axis], -gain * _slope(point[axis], point[2], camera[2][axis])[0], camera[0][2])


@inlined
def _determinant(across: Vector, down: Vector) -> float:
    """Of a footprint's covariance before the blur."""
    return _dot(across, across) * _dot(down, down) - _dot(across, down) ** 2


@inlined
def _basis_at(offset: Vector) -> tuple[float, ...]:
    shrink = 1 / math.sqrt(_dot(offset, offset))
    return _harmonics_at(offset[0] * shrink, offset[1] * shrink, offset[2] * shrink)


@inlined
def _set_basis(basis: Array, offset: Vector) -> None:
    values = _basis_at(offset)
    for k in range(len(values)):
        basis[k] = values[k]


@kernel
def _project(block: int, numbers: Array, used: int, is_antialiased: bool, splats: Any, out: Array) -> None:
    camera, blur = _camera(numbers), PIXEL_BLUR if is_antialiased else BLUR
    means, log_scales, rotations, opacity_logits, colors, harmonics = splats
    (fx, cx, width), (fy, cy, height) = camera[2]
    basis = np.empty(15, np.float32)
    for n in range(block, min(block + BLOCK, len(means))):
        for column in range(DEPTH + 1):
            out[n, column] = 0
        offset = _offset(camera, means, n)
        point = _times(camera[0], offset)
        if not point[2] > NEAR:
            continue
        w, x, y, z, _ = _unit_quaternion(rotations, n)
        rotation, scales = _rotation(w, x, y, z), _scales(log_scales, n)
        across = _each(_transposed_times(rotation, _jacobian(camera, point, 0)), scales)
        down = _each(_transposed_times(rotation, _jacobian(camera, point, 1)), scales)
        xx, xy, yy = _dot(across, across) + blur, _dot(across, down), _dot(down, down) + blur
        u, v = fx * point[0] / point[2] + cx, fy * point[1] / point[2] + cy
        inverse, one_over_opacity = 1 / (xx * yy - xy * xy), np.float32(1) + math.exp(-opacity_logits[n])
        if is_antialiased:
            one_over_opacity /= np.float32(math.sqrt(max(_determinant(across, down), LEAST_DETERMINANT) * inverse))
        log_opacity = -math.log(one_over_opacity)
        radius2 = 2 * (log_opacity - LOG_LEAST_ALPHA)
        beside, beyond = max(-u, u - width, 0.0), max(-v, v - height, 0.0)
        if not (beside * beside < radius2 * xx and beyond * beyond < radius2 * yy):
            continue
        out[n, X], out[n, Y], out[n, LOG_OPACITY], out[n, DEPTH] = u, v, log_opacity, point[2]
        out[n, XX], out[n, XY], out[n, YY] = yy * inverse, -xy * inverse, xx * inverse
        _set_basis(basis, offset)
        red = green = blue = np.float32(0.5)
        for k in range(used):
            red += basis[k] * harmonics[n, k, 0]
            green += basis[k] * harmonics[n, k, 1]
            blue += basis[k] * harmonics[n, k, 2]
        for channel, value in enumerate((red, green, blue)):
            value += np.float32(CONSTANT_HARMONIC) * colors[n, channel]
            out[n, RED + channel] = 0 if value < 0 else value


@kernel
def _clear(results: Any, block: int) -> None:
    """A block at a time, so that it is in the cache when its values come."""
    for result in literal_unroll(results):
        values = result[block : block + BLOCK].reshape(-1)
        for index in range(len(values)):
            values[index] = 0


@kernel
def _project_backward(
    block: int,
    numbers: Array,
    used: int,
    is_antialiased: bool,
    splats: Any,
    out: Array,
    gradient: Array,
    results: Any,
    to_camera: Array,
) -> None:
    """`to_x` is the gradient at x. Colour gives the means none. `to_camera` has a sum per block, or is empty."""
    camera, blur = _camera(numbers), PIXEL_BLUR if is_antialiased else BLUR
    means, log_scales, rotations, opacity_logits, _, harmonics = splats
    to_means, to_log_scales, to_rotations, to_logits, to_colors, to_harmonics = results
    basis, to_basis, total = np.empty(15, np.float32), np.zeros(15), np.zeros((6, 3))
    for n in range(block, min(block + BLOCK, len(means))):
        if gradient[n, PULL] == 0 and gradient[n, RED] == 0 and gradient[n, LOG_OPACITY] == 0:
            continue  # hidden, or out of sight
        offset = _offset(camera, means, n)
        _set_basis(basis, offset)
        for channel in range(3):
            to_color = gradient[n, RED + channel] if out[n, RED + channel] > 0 else np.float32(0)
            to_colors[n, channel] += CONSTANT_HARMONIC * to_color
            for k in range(used):
                to_harmonics[n, k, channel] += basis[k] * to_color
        to_log_opacity = gradient[n, LOG_OPACITY]
        if is_antialiased:
            to_logits[n] += to_log_opacity / (1 + math.exp(opacity_logits[n]))
        else:
            to_logits[n] += to_log_opacity * (1 - math.exp(out[n, LOG_OPACITY]))

        point = _times(camera[0], offset)
        w, x, y, z, shrink = _unit_quaternion(rotations, n)
        rotation, scales = _rotation(w, x, y, z), _scales(log_scales, n)
        jacobian_x, jacobian_y = _jacobian(camera, point, 0), _jacobian(camera, point, 1)
        across = _each(_transposed_times(rotation, jacobian_x), scales)
        down = _each(_transposed_times(rotation, jacobian_y), scales)
        # The covariance is M Mᵀ, with M's rows `across` and `down`, and K is its inverse: to_M = -2 K to_K K M.
        xx, xy, yy = _dot(across, across) + blur, _dot(across, down), _dot(down, down) + blur
        inverse = 1 / (xx * yy - xy * xy)
        xx, xy, yy = yy * inverse, -xy * inverse, xx * inverse
        upper, lower = _mix(xx, across, xy, down), _mix(xy, across, yy, down)
        to_xx, to_xy, to_yy = -2.0 * gradient[n, XX], -1.0 * gradient[n, XY], -2.0 * gradient[n, YY]
        first, second = _mix(to_xx, upper, to_xy, lower), _mix(to_xy, upper, to_yy, lower)
        to_across, to_down = _mix(xx, first, xy, second), _mix(xy, first, yy, second)
        if is_antialiased:  # half the logarithm of a covariance's determinant has the gradient K M
            unblurred, mixed = _determinant(across, down), _dot(across, down)
            share = to_log_opacity / unblurred if unblurred > LEAST_DETERMINANT else 0.0
            to_across = _mix(1.0, to_across, share, _mix(_dot(down, down), across, -mixed, down))
            to_down = _mix(1.0, to_down, share, _mix(_dot(across, across), down, -mixed, across))
            to_across, to_down = (
                _mix(1.0, to_across, -1.0 * to_log_opacity, upper),
                _mix(1.0, to_down, -1.0 * to_log_opacity, lower),
            )
        for axis in range(3):
            to_log_scales[n, axis] += to_across[axis] * across[axis] + to_down[axis] * down[axis]
        to_across, to_down = _each(to_across, scales), _each(to_down, scales)

        # At a small turn about the splat's own axes, and from there at its quaternion.
        a, b = _transposed_times(rotation, jacobian_x), _transposed_times(rotation, jacobian_y)
        turn_x = to_across[1] * a[2] - to_across[2] * a[1] + to_down[1] * b[2] - to_down[2] * b[1]
        turn_y = to_across[2] * a[0] - to_across[0] * a[2] + to_down[2] * b[0] - to_down[0] * b[2]
        turn_z = to_across[0] * a[1] - to_across[1] * a[0] + to_down[0] * b[1] - to_down[1] * b[0]
        to_rotations[n, 0] += 2 * shrink * (-x * turn_x - y * turn_y - z * turn_z)
        to_rotations[n, 1] += 2 * shrink * (w * turn_x - z * turn_y + y * turn_z)
        to_rotations[n, 2] += 2 * shrink * (z * turn_x + w * turn_y - x * turn_z)
        to_rotations[n, 3] += 2 * shrink * (-y * turn_x + x * turn_y + w * turn_z)

        to_jacobian_x, to_jacobian_y = _times(rotation, to_across), _times(rotation, to_down)
        to_x, depth_by_x = _to_point(camera, point, 0, gradient[n, X], to_jacobian_x)
        to_y, depth_by_y = _to_point(camera, point, 1, gradient[n, Y], to_jacobian_y)
        to_point = to_x, to_y, depth_by_x + depth_by_y
        to_mean = _transposed_times(camera[0], to_point)
        for axis in range(3):
            to_means[n, axis] += to_mean[axis]

        if len(to_camera):
            for k in range(used):
                to_basis[k] = 0
                for channel in range(3):
                    if out[n, RED + channel] > 0:
                        to_basis[k] += harmonics[n, k, channel] * gradient[n, RED + channel]
            to_offset = _mix(1.0, to_mean, 1.0, _to_sight(offset, to_basis))
            for axis in range(3):
                _add_to_row(total, axis, to_point[axis], offset)
            _add_to_row(total, 3, -1.0, to_offset)
            _add_to_lens(total, camera, point, 0, gradient[n, X], to_jacobian_x)
            _add_to_lens(total, camera, point, 1, gradient[n, Y], to_jacobian_y)
    if len(to_camera):
        to_camera[block // BLOCK] = total


@inlined
def _add_to_row(total: Array, row: int, factor: float, vector: Vector) -> None:
    for axis in range(3):
        total[row, axis] += factor * vector[axis]


@inlined
def _add_to_lens(total: Array, camera: Any, point: Vector, axis: int, to_pixel: float, to_jacobian: Vector) -> None:
    """Add the gradients at one focal length and centre, and those that the Jacobian gives the camera's axes."""
    gain, (slope, is_free) = camera[2][axis][0] / point[2], _slope(point[axis], point[2], camera[2][axis])
    _add_to_row(total, axis, gain, to_jacobian)
    _add_to_row(total, 2, -gain * slope, to_jacobian)
    sideways, forwards = _dot(to_jacobian, camera[0][axis]), _dot(to_jacobian, camera[0][2])
    total[4 + axis, 0] += (to_pixel * point[axis] + sideways - (slope * forwards if is_free else 0.0)) / point[2]
    total[4 + axis, 1] += to_pixel + (0.0 if is_free else forwards / point[2])


@inlined
def _to_sight(offset: Vector, to_basis: Array) -> Vector:
    """The gradient that a splat's colour gives its offset from the camera, by central differences in float64."""
    step = 1e-5 * math.sqrt(_dot(offset, offset))
    return (
        _rise(to_basis, offset, step, (1.0, 0.0, 0.0)),
        _rise(to_basis, offset, step, (0.0, 1.0, 0.0)),
        _rise(to_basis, offset, step, (0.0, 0.0, 1.0)),
    )


@inlined
def _rise(weights: Array, offset: Vector, step: float, way: Vector) -> float:
    ahead, behind = _basis_at(_mix(1.0, offset, step, way)), _basis_at(_mix(1.0, offset, -step, way))
    total = 0.0
    for k in range(len(ahead)):
        total += weights[k] * (ahead[k] - behind[k])
    return total / (2 * step)


@inlined
def _to_point(camera: Any, point: Vector, axis: int, to_pixel: float, to_jacobian: Vector) -> tuple[float, float]:
    """The gradients at the point's coordinate along one of the camera's axes, and at its depth."""
    gain, (slope, is_free) = camera[2][axis][0] / point[2], _slope(point[axis], point[2], camera[2][axis])
    to_gain = _dot(to_jacobian, camera[0][axis]) - slope * _dot(to_jacobian, camera[0][2])
    to_along = gain * (to_pixel - (_dot(to_jacobian, camera[0][2]) / point[2] if is_free else 0.0))
    return to_along, -(to_along * point[axis] + to_gain * gain) / point[2]


@parallel_kernel
def _project_all(workers: int, cameras: Array, used: int, is_antialiased: bool, splats: Any, out: Array) -> None:
    for worker in prange(workers):
        for block in range(np.int64(worker) * BLOCK, out.shape[1], workers * BLOCK):
            for view in range(len(cameras)):
                _project(block, cameras[view], used, is_antialiased, splats, out[view])


@parallel_kernel
def _project_backward_all(
    workers: int,
    cameras: Array,
    used: int,
    is_antialiased: bool,
    splats: Any,
    out: Array,
    gradient: Array,
    results: Any,
    to_cameras: Array,
) -> None:
    for worker in prange(workers):
        for block in range(np.int64(worker) * BLOCK, out.shape[1], workers * BLOCK):
            _clear(results, block)
            for view in range(len(cameras)):
                arrays = out[view], gradient[view], results, to_cameras[view]
                _project_backward(block, cameras[view], used, is_antialiased, splats, *arrays)
