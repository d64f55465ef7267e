"""Run as a script, since Triton decides at its import whether to interpret: `triton_checks.py dense` or `compile`."""

import re
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from accel_train.recipes.splat import projection, triton_rasteriser

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from dense_splats import assert_like_dense, random_scene


def render(splats, camera, used, is_antialiased):
    footprints = projection.project(splats, camera, used, is_antialiased).to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    return footprints, triton_rasteriser.Rasterise.apply(footprints, camera.width, camera.height)


if sys.argv[1] == "dense":
    assert_like_dense(render, *random_scene(), is_antialiased=True)
else:
    kinds = dict.fromkeys(("starts", "splats", "places"), "*i64") | {"width": "i32", "height": "i32"}
    for kernel in (triton_rasteriser.blend, triton_rasteriser.blend_backward):
        source = triton.compiler.ASTSource(kernel, {name: kinds.get(name, "*fp32") for name in kernel.arg_names})
        built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": triton_rasteriser.WARPS})
        assert built.asm["cubin"]
        assert not re.search(r"\s(atom|red)\.", built.asm["ptx"])
