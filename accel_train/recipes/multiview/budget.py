"""VGGT's batches by image budget: each draws a number of frames, and holds as many sets as the budget allows."""

from collections.abc import Iterator

import torch

from accel_train.recipes.multiview.data import Frames, TrainingSets, draw_frame_count

Index = tuple[str, int, int]
"""A scene, the set's first frame, and its number of frames."""


class AllScenes:
    """The training sets of every scene as one dataset."""

    def __init__(self, scenes: dict[str, TrainingSets]) -> None:
        self.scenes = scenes

    def __len__(self) -> int:
        return sum(map(len, self.scenes.values()))

    def __getitems__(self, indices: list[Index]) -> Frames:
        sets = [vars(self.scenes[scene].sets_of([first], frames)).values() for scene, first, frames in indices]
        return Frames(*map(torch.cat, zip(*sets, strict=True)))


class ByImageBudget:
    """A batch sampler that goes through every set once per epoch."""

    def __init__(self, scenes: dict[str, TrainingSets], frames: tuple[int, int], budget: int) -> None:
        self.sets = [(scene, first) for scene, sets in scenes.items() for first in range(len(sets))]
        self.frames, self.budget = frames, budget

    def __iter__(self) -> Iterator[list[Index]]:
        order, start = torch.randperm(len(self.sets)).tolist(), 0
        while start < len(order):
            frames = draw_frame_count(self.frames)
            chosen = [self.sets[number] for number in order[start : start + self.budget // frames]]
            yield [(scene, first, frames) for scene, first in chosen]
            start += len(chosen)
