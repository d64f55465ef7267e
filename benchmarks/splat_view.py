"""One view of random splats, forwards and backwards: the `splat` recipe, and gsplat if that is installed."""

import importlib.util
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import tyro
from devices import IS_TOY, kernel_times, wait

from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.views import View
from accel_train.recipes.splat import kernels
from accel_train.recipes.splat.conventions import NEAR
from accel_train.recipes.splat.projection import Gaussians

COUNT, SIDE, ROUNDS = (30, 16, 1) if IS_TOY else (300_000, 800, 20)


def shell_of_splats() -> Gaussians:
    """Flat and near a surface, as trained splats are. Each is a few pixels wide."""
    splats = Gaussians(
        means=F.normalize(torch.randn(COUNT, 3)) * (0.3 + 0.01 * torch.randn(COUNT, 1)),
        log_scales=math.log(2 / SIDE) + 0.6 * torch.randn(COUNT, 3) - torch.tensor([0, 0, 2.0]),
        rotations=torch.randn(COUNT, 4),
        opacity_logits=2 * torch.randn(COUNT),
        colors=torch.randn(COUNT, 3),
        harmonics=0.1 * torch.randn(COUNT, 15, 3),
    )
    return Gaussians(*(values.cuda().requires_grad_() for values in splats))


def ours(splats: Gaussians, camera: Camera, project=kernels.project, rasterise=kernels.rasterise) -> torch.Tensor:
    return rasterise(project(splats, [camera], 15)[0], SIDE, SIDE)[:3]


def by_gsplat(splats: Gaussians, T_camera_world: torch.Tensor, lens: torch.Tensor) -> torch.Tensor:
    import gsplat

    shapes = splats.means, splats.rotations, splats.log_scales.exp(), splats.opacity_logits.sigmoid()
    colors = torch.cat([splats.colors[:, None], splats.harmonics], 1)
    options = {"near_plane": NEAR, "sh_degree": 3, "packed": False, "absgrad": True}
    return gsplat.rasterization(*shapes, colors, T_camera_world, lens, SIDE, SIDE, **options)[0][0].permute(2, 0, 1)


def show(name: str, forward: Callable[[], torch.Tensor], inputs: list[torch.Tensor]) -> None:
    weights = torch.randn_like(forward())

    def both_ways() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(forward(), inputs, weights)

    repeats = all(map(torch.equal, both_ways(), both_ways()))
    began = time.perf_counter()
    for _ in range(ROUNDS):
        both_ways()
    wait()
    seconds, parts = (time.perf_counter() - began) / ROUNDS, kernel_times(both_ways, 1)
    print(
        f"  {name:20}{1000 * seconds:8.2f} ms, of the GPU {1000 * sum(own for _, own, _ in parts):.2f}, in "
        f"{sum(count for *_, count in parts):.0f} kernels; {'the same' if repeats else 'other'} bits twice",
        flush=True,
    )


def main(trial: Path | None = None) -> None:
    """`trial` is a file of other kernels to time, with a `project` and a `Rasterise` like the recipe's."""
    torch.manual_seed(0)
    splats, pose, focal = shell_of_splats(), torch.eye(4), 1.39 * SIDE
    pose[2, 3] = -1
    camera = Camera(pose.cuda(), SIDE, SIDE, focal, focal, SIDE / 2, SIDE / 2)
    print(f"{COUNT:,} splats at {SIDE}×{SIDE}")
    show("accel-train", partial(ours, splats, camera), list(splats))
    if trial:
        sys.path.append(str(trial.parent))
        tried = importlib.import_module(trial.stem)
        show(trial.name, partial(ours, splats, camera, tried.project, tried.Rasterise.apply), list(splats))
    image = torch.rand(4, SIDE, SIDE, device="cuda", requires_grad=True)
    photo, white = torch.randint(256, (SIDE, SIDE, 4), dtype=torch.uint8).cuda(), torch.ones(3).cuda()
    show("its losses", lambda: kernels.compare(image, View(camera, photo), white)[:2], [image])
    if IS_TOY or importlib.util.find_spec("gsplat") is None:
        print("  gsplat is left out: it needs to be installed, and a real GPU")
        return
    lens = torch.tensor([[[focal, 0, SIDE / 2], [0, focal, SIDE / 2], [0, 0, 1]]]).cuda()
    theirs = partial(by_gsplat, splats, pose.inverse()[None].contiguous().cuda(), lens)
    show("gsplat", theirs, list(splats))
    print(f"  the pictures agree to {-10 * (theirs() - ours(splats, camera)).square().mean().log10():.1f} dB")


if __name__ == "__main__":
    tyro.cli(main)
