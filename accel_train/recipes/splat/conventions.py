"""What the CPU and the CUDA kernels agree on. The numbers are those of Kerbl et al., which splat viewers share.

A splat's *footprint* is its Gaussian on the screen, as one row of `COLUMNS`. At an offset (dx, dy) from its centre, its
alpha is `exp(log_opacity - (xx dx² + yy dy²) / 2 - xy dx dy)`. A depth of 0 marks a splat that is out of sight.
"""

from typing import Any

COLUMNS = ("x", "y", "xx", "xy", "yy", "log_opacity", "red", "green", "blue", "depth")
X, Y, XX, XY, YY, LOG_OPACITY, RED, GREEN, BLUE, DEPTH = range(len(COLUMNS))
PULL = DEPTH
"""Depth only sorts. In its column of the gradient, rasterisers give the sum of the pixels' absolute pulls."""

LEAST_ALPHA, MOST_ALPHA = 1 / 255, 0.99
LEAST_LIGHT = 1e-3
"""A pixel is finished once less than this share of light passes the splats in front."""
BLUR = 0.3
"""The variance, in square pixels, that plain renderers add to each footprint so that none falls between pixels."""
PIXEL_BLUR = 0.1
"""What antialiasing adds in its place, as a pixel's area does. The splat gets fainter by as much as it grows."""
LEAST_VARIANCE = 0.2
"""Of a splat along any axis, in square pixels of the photo that shows it largest. Both are Mip-Splatting's."""
LEAST_DETERMINANT = 1e-12
NEAR = 0.04
"""In the model's unit, which is about a camera's distance from the subject."""
MARGIN = 0.15
"""Further outside the picture than this share of its size, a splat's perspective is taken as it is there."""
CONSTANT_HARMONIC = 0.28209479177387814


def harmonics_at(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    """The real spherical harmonics of degrees 1 to 3 for a unit direction, of numbers or of tensors."""
    xx, yy, zz = x * x, y * y, z * z
    return (
        -0.4886025119029199 * y,
        0.4886025119029199 * z,
        -0.4886025119029199 * x,
        1.0925484305920792 * x * y,
        -1.0925484305920792 * y * z,
        0.31539156525252005 * (3 * zz - 1),
        -1.0925484305920792 * x * z,
        0.5462742152960396 * (xx - yy),
        -0.5900435899266435 * y * (3 * xx - yy),
        2.890611442640554 * x * y * z,
        -0.4570457994644658 * y * (5 * zz - 1),
        0.3731763325901154 * z * (5 * zz - 3),
        -0.4570457994644658 * x * (5 * zz - 1),
        1.445305721320277 * z * (xx - yy),
        -0.5900435899266435 * x * (xx - 3 * yy),
    )
