"""`accel-train render RUN`"""

import math
import os
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import tyro
from torch import Tensor
from tqdm import tqdm

from accel_train.base.errors import UserError, import_extra, no_match
from accel_train.base.files import file_name
from accel_train.storage import layout, own_files
from accel_train.storage.checkpoints import CHECKSUMS
from accel_train.viewing.paths import along
from accel_train.viewing.scenes import framed, load_scene, render_layers, viewpoints_of

LARGEST_SIDE = 16384
SMPTE_170M = 6
"""The colour matrix that FFmpeg converts by. Unless it is told, a player assumes another for a large picture."""


def render(
    run: Path,
    /,
    out: Path | None = None,
    path: str = "orbit",
    layer: str | None = None,
    size: tuple[int, int] | None = None,
    seconds: float = 6.0,
    fps: float = 30.0,
    task: str | None = None,
) -> None:
    """Write an MP4 of a run's scene.

    Args:
        run: A run folder, a checkpoint, a weights file, or a PLY of splats.
        out: The video. None: PATH.mp4 in the run's folder.
        path: orbit, or cameras for the way through those of the capture.
        layer: colour, depth, or another that the task renders. None: its first.
        size: Width and height. None: in the shape of the photos, 640 at the longer side.
        seconds: The length.
        fps: Frames per second.
        task: For a task of your own: file.py:Class.
    """
    import_extra("av", "video", "accel-train render")
    if not (0.01 <= fps <= 1000 and 0 < seconds <= 3600) or (size and not 1 < min(size) <= max(size) <= LARGEST_SIDE):
        raise UserError(
            f"Give --fps up to 1000, --seconds up to 3600, both above 0, and --size from 2 to {LARGEST_SIDE}."
        )
    out = out or _default_place(run, file_name(f"{path}-{layer}" if layer else path))
    if out.exists() or out.suffix.lower() != ".mp4":
        raise UserError(f"{out} {'exists' if out.exists() else 'does not end in .mp4'}. Choose another --out.")
    scene = load_scene(run, task)
    paths = {name: viewpoints for name, viewpoints in viewpoints_of(*scene).items() if viewpoints}
    if path not in paths:
        raise UserError(f"{no_match('--path', path, paths)} A task gives its paths in viewpoints(self, model).")
    first = paths[path][0]
    width, height = size or (first.width + first.width % 2, first.height + first.height % 2)

    def frames() -> Iterable[Tensor]:
        for viewpoint in tqdm(along(paths[path], math.ceil(seconds * fps)), unit="frame", leave=False, disable=None):
            layers = render_layers(*scene, framed(viewpoint, width, height))
            if layer is not None and layer not in layers:
                raise no_match("--layer", layer, layers)
            yield layers[layer or next(iter(layers))]

    try:
        with own_files.creating(out) as partial:
            write_video(partial, frames(), width, height, fps)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    print(f"Wrote {out}: {width}×{height}, {seconds:g} seconds.")


def _default_place(source: Path, name: str) -> Path:
    """Never inside a checkpoint, which the run may delete."""
    folder = source if source.is_dir() else source.parent
    if not (folder / CHECKSUMS).is_file():
        return folder / f"{name}.mp4"
    checkpoint = Path(os.path.abspath(folder))
    return checkpoint.parents[checkpoint.parent.name == layout.CHECKPOINTS] / f"{name}-{checkpoint.name}.mp4"


def write_video(path: Path, frames: Iterable[Tensor], width: int, height: int, fps: float) -> None:
    import av

    # Without its own protocol, FFmpeg would take what stands before a colon for one.
    with av.open(f"file:{path}", "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "18"})
        stream.width, stream.height, stream.codec_context.colorspace = width, height, SMPTE_170M
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"  # which more players take, at even sizes
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.numpy(), format="rgb24")))
        container.mux(stream.encode())


def main(arguments: list[str]) -> None:
    tyro.cli(render, args=arguments, prog="accel-train render")
