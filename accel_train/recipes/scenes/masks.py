"""Find each photo's mask, and apply it."""

import dataclasses
from pathlib import Path
from typing import Literal

from accel_train.recipes.image_files import inspect_image, read_coverage
from accel_train.recipes.scenes.frames import Frame, ImageFinder
from accel_train.recipes.scenes.views import View

MaskUse = Literal["auto", "ignore", "cut-out", "off"]


class MaskFinder:
    def __init__(self) -> None:
        self._finders: dict[Path, ImageFinder] = {}

    def beside(self, image: Path) -> Path | None:
        """In a folder `masks` beside that of the images: as a.jpg.png, like COLMAP's, or as a.png."""
        for images in (folder for folder in image.parents[:3] if folder.name.startswith("images")):
            for name in dict.fromkeys((images.name.replace("images", "masks", 1), "masks")):
                finder = self._finders.setdefault(images.with_name(name), ImageFinder(images.with_name(name)))
                inside = image.relative_to(images)
                if found := finder.find(f"{inside}.png") or finder.find(str(inside.with_suffix(""))):
                    return found
        return None


def masked(view: View, frame: Frame, is_cut_out: bool) -> View:
    """Black in a mask is empty space if `is_cut_out`, and else what training and metrics pass over."""
    size, rgba, kept = (view.camera.width, view.camera.height), view.rgba.clone(), []
    if frame.mask:
        coverage = read_coverage(inspect_image(frame.mask, frame.file.size), size)
        if is_cut_out:
            rgba[..., 3] = rgba[..., 3].minimum(coverage)
        else:
            kept.append(coverage == 255)
    # Instant-NGP's marks what to pass over in white.
    if (moving := frame.file.path.with_name(f"dynamic_mask_{frame.file.path.stem}.png")).is_file():
        kept.append(read_coverage(inspect_image(moving, frame.file.size), size) == 0)
    return dataclasses.replace(view, rgba=rgba).restricted_to(*kept)
