"""Write a copy of a Blender scene whose training cameras are off, to see what pose refinement wins back."""

import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
import tyro

from accel_train.recipes.rotations import from_axis_angle


def main(scene: Path, out: Path, /, degrees: float = 1, share: float = 0.01, seed: int = 0) -> None:
    """Each camera turns by `degrees` and moves by `share` of its distance, both in a random direction.

    Four training views become validation views, with their true cameras.
    """
    generator, lists = torch.Generator().manual_seed(seed), {}
    for split in ("train", "test"):
        lists[split] = json.loads((scene / f"transforms_{split}.json").read_bytes())
        for frame in lists[split]["frames"]:
            frame["file_path"] = str((scene / frame["file_path"]).resolve())
    frames = lists["train"]["frames"]
    held_out = frames[len(frames) // 8 :: len(frames) // 4]
    lists["val"] = lists["train"] | {"frames": held_out}
    lists["train"]["frames"] = [frame for frame in frames if frame not in held_out]
    for frame in lists["train"]["frames"]:
        pose = torch.tensor(frame["transform_matrix"])
        axis, way = F.normalize(torch.randn(2, 3, generator=generator), dim=1)
        pose[:3, :3] = from_axis_angle(math.radians(degrees) * axis) @ pose[:3, :3]
        pose[:3, 3] += share * pose[:3, 3].norm() * way
        frame["transform_matrix"] = pose.tolist()
    out.mkdir(parents=True)
    for split, listed in lists.items():
        (out / f"transforms_{split}.json").write_text(json.dumps(listed))


if __name__ == "__main__":
    tyro.cli(main)
