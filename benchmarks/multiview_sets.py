"""Score a `multiview` run on its validation sets with shuffled frames, and on frames spread over a whole recording."""

from pathlib import Path

import torch
import tyro

import accel_train
from accel_train.recipes.multiview import Multiview
from accel_train.recipes.multiview.data import Frames, fixed_set


def main(run: Path, /, data: Path) -> None:
    """`data` is the run's, and holds one recording."""
    torch.manual_seed(0)
    task, model = Multiview(data=data), accel_train.load_model(run)
    val, matcher = task.build_data().val, model.matcher
    [recording], shuffled = val.recordings, []
    for sample in map(val.__getitem__, range(len(val))):
        order = torch.randperm(len(sample.images))
        shuffled.append(Frames(*(values[order] for values in vars(sample).values())))
    eights = [torch.linspace(cut, len(recording.rgb) - 1 - cut, 8).long() for cut in range(0, 30, 10)]
    for name, sets in {
        "shuffled": shuffled,
        "spread": [fixed_set(recording, each, task.size) for each in eights],
    }.items():
        batch = Frames(*map(torch.stack, zip(*(vars(each).values() for each in sets), strict=True)))
        for method, own in (("adjusted", matcher), ("camera head", None)):
            model.matcher = own
            with torch.no_grad():
                scores = task.metrics(model, batch)
            print(name, method, *(f"{key} {scores[key].mean():.3f}" for key in ("auc30", "rotation_deg", "abs_rel")))


if __name__ == "__main__":
    tyro.cli(main)
