"""What the readers of each layout give, and how they find the images that it lists."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from torch import Tensor

from accel_train import UserError
from accel_train.recipes.image_files import SUFFIXES, ImageFile
from accel_train.recipes.scenes.cameras import Camera


@dataclass(frozen=True)
class Frame:
    camera: Camera
    """At the size of the file, and in float64."""
    file: ImageFile
    points: Tensor | None = None
    """(N, 3): the sparse points that structure from motion saw in it."""
    mask: Path | None = None
    shrunk: float = 1
    """How far the file is shrunk already, as those in `images_4` are."""


@dataclass(frozen=True)
class Capture:
    train: list[Frame]
    val: list[Frame] = field(default_factory=list)
    test: list[Frame] = field(default_factory=list)
    points: Tensor | None = None
    region: Sequence[float] | None = None
    """The centre and the radius of the subject, if the files state them."""
    is_cut_out: bool = False
    """Its masks are the subject's outlines."""
    faults: Sequence[str] = ()
    """As in `Scene`."""


def choose_images(project: Path, downscale: float, name: str = "images") -> tuple[Path, int] | None:
    """Of `images`, `images_2` and so on: the smallest that are still large enough, and their factor."""
    named = {re.fullmatch(rf"{re.escape(name)}(?:_([1-9]\d*))?", p.name): p for p in project.glob("*") if p.is_dir()}
    by_factor = {int(match[1] or 1): path for match, path in named.items() if match and any(path.iterdir())}
    if not by_factor:
        return None
    factor = max((factor for factor in by_factor if factor <= downscale), default=min(by_factor))
    return by_factor[factor], factor


class ImageFinder:
    """Finds a listed image whatever its slashes, its letter case, or the extension that the list left out."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._entries: dict[Path, dict[str, Path]] = {}
        self._claimed: dict[Path, PurePosixPath] = {}

    def find(self, listed: str) -> Path | None:
        path = PurePosixPath(listed.replace("\\", "/"))
        # A list from another machine may hold absolute paths: then as many of their last folders as exist decide.
        for start in range(max(1, len(path.parent.parts))):
            folder = self.root.joinpath(*path.parent.parts[start:])
            if folder not in self._entries:
                files = [entry for entry in sorted(folder.glob("*")) if entry.is_file()]
                self._entries[folder] = {f.name.lower(): f for f in files} | {f.name: f for f in files}
            for name in (path.name, *(path.name.lower() + suffix for suffix in ("", *SUFFIXES))):
                if found := self._entries[folder].get(name):
                    return found
        return None

    def claim(self, listed: str, may_be_converted: bool = False) -> Path | None:
        """As `find`, for a frame of its own. Shrunk copies are often saved in another format than the list names."""
        path = PurePosixPath(listed.replace("\\", "/"))
        found = self.find(listed)
        if found is None and may_be_converted and path.suffix:
            found = self.find(str(path.with_suffix("")))
        if found and (earlier := self._claimed.setdefault(found, path)) != path:
            raise UserError(f"{earlier} and {path} both lead to the image {found}. Put each where it is listed.")
        return found
