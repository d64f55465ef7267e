"""Find each photo's mask, and apply it."""

import dataclasses
from pathlib import Path
from typing import Literal

from accel_train.recipes.data_folders import search
from accel_train.recipes.image_files import SUFFIXES, inspect_image, read_coverage
from accel_train.recipes.scenes.frames import Frame, ImageFinder
from accel_train.recipes.scenes.views import View

MaskUse = Literal["auto", "ignore", "cut-out", "off"]


class MaskFinder:
    """Looks in a folder `masks` beside that of the images. With `photos`, that is this one, whatever its name."""

    def __init__(self, photos: Path | None = None, knows_suffixes: bool = True) -> None:
        self._photos, self._knows_suffixes = photos, knows_suffixes
        self._finders: dict[Path, ImageFinder] = {}
        self._unmasked: dict[Path, Path] = {}
        """For each folder of masks, the folder of the images, if one of those has no mask."""

    def beside(self, image: Path) -> Path | None:
        """As a.jpg.png, like COLMAP's, or as a.png, a.mask.png or a_mask.png, in any format."""
        places = [(images, masks) for images in image.parents[:3] for masks in self._folders_for(images)]
        for images, masks in places:
            if found := self._find(masks, image.relative_to(images)):
                return found
        self._unmasked |= {masks: images for images, masks in places}
        return None

    def _folders_for(self, images: Path) -> list[Path]:
        if images.name.startswith("images"):
            return [images.with_name(name) for name in (images.name.replace("images", "masks", 1), "masks")]
        return [images / "masks", images.absolute().parent / "masks"] if images == self._photos else []

    def _find(self, masks: Path, inside: Path) -> Path | None:
        finder, stem = self._finders.setdefault(masks, ImageFinder(masks)), str(inside.with_suffix(""))
        names = [f"{inside}.png", stem]
        if self._knows_suffixes:
            names += [f"{stem}.mask", f"{stem}_mask", str(inside)]
        return next(filter(None, map(finder.find, names)), None)

    def describe_strays(self) -> str | None:
        """If some photos have found no mask, and some masks belong to no photo."""
        for masks, images in sorted(self._unmasked.items()):
            given, photos = ([path for path in search(f) if path.suffix.lower() in SUFFIXES] for f in (masks, images))
            taken = {self._find(masks, photo.relative_to(images)) for photo in photos}
            if strays := [path for path in given if path not in taken and not path.name.startswith(".")]:
                return (
                    f"{len(strays)} of the masks in {masks} match no photo, such as {strays[0].name}, while some "
                    f"photos have none. Name each like its photo, as {photos[0].stem}.png, or move those masks away."
                )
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
