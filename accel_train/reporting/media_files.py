"""Write what `visualize` gave to `media/`, and make TensorBoard's summary of it."""

import io
import math
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor

from accel_train.base.errors import UserError
from accel_train.base.files import FileNames
from accel_train.config.schema import MediaConfig
from accel_train.media import Figure, Image, Mesh, Text, Video, on_host, to_bytes
from accel_train.storage import layout, own_files

MAX_BOARD_VERTICES = 50_000  # TensorBoard's writer and its viewer both crawl beyond; the file has them all


def write_media(
    folder: Path, names: FileNames, tag: str, step: int, media: Any, config: MediaConfig
) -> tuple[Path, Any]:
    """Into the run in `folder`. Returns the file and the summary."""
    from torch.utils.tensorboard import summary

    board = None
    if isinstance(media, Text | str):
        text = media.text if isinstance(media, Text) else media
        suffix, content = "txt", text.encode(errors="backslashreplace")
        # Indented, or TensorBoard would read it as Markdown.
        board = summary.text(tag, "\n".join("    " + line for line in content.decode().splitlines()))
    elif isinstance(media, Mesh):
        suffix, content = "ply", media._encode()
        if len(media.vertices) <= MAX_BOARD_VERTICES:
            colors = None if media.colors is None else to_bytes(media.colors)[None]
            faces = None if media.faces is None else on_host(media.faces)[None]
            board = summary.mesh(tag, on_host(media.vertices).float()[None], colors, faces, None)
    elif isinstance(media, Image | Video | Figure):
        suffix, content = _encode_picture(tag, media, config)
        width, height = PIL.Image.open(io.BytesIO(content)).size
        picture = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=content)
        board = Summary(value=[Summary.Value(tag=tag, image=picture)])
    else:
        raise UserError(
            f"visualize gave a {type(media).__name__} for {tag!r}. Mark it as what it is: "
            "accel_train.Image(pixels), Video(frames), Figure(figure), Mesh(vertices, faces) or Text(text)."
        )
    path = folder / layout.MEDIA / names.of(tag) / f"step-{step:08d}.{suffix}"
    with own_files.replacing(path, folder) as partial:
        partial.write_bytes(content)
    return path, board


def _encode_picture(tag: str, media: Image | Video | Figure, config: MediaConfig) -> tuple[str, bytes]:
    buffer = io.BytesIO()
    if isinstance(media, Figure):
        import matplotlib.pyplot

        media.figure.savefig(buffer, format="png")
        matplotlib.pyplot.close(media.figure)
    elif isinstance(media, Image):
        _picture(tag, to_bytes(media.pixels), config.samples).save(buffer, "png")
    else:
        clip = to_bytes(media.frames)
        first, *rest = (_picture(tag, frame, config.samples) for frame in clip.unbind(1 if clip.ndim == 5 else 0))
        first.save(buffer, "gif", save_all=True, append_images=rest, duration=round(1000 / config.fps), loop=0)
    return "gif" if isinstance(media, Video) else "png", buffer.getvalue()


def _picture(tag: str, pixels: Tensor, most: int) -> PIL.Image.Image:
    if not 2 <= pixels.ndim <= 4 or (pixels.ndim > 2 and pixels.shape[-3] not in (1, 3, 4)) or not pixels.numel():
        raise UserError(
            f"The picture {tag!r} has the shape {tuple(pixels.shape)}. Give (H, W), (C, H, W) or (N, C, H, W), "
            "with 1, 3 or 4 channels."
        )
    cells = pixels[(None,) * (4 - pixels.ndim)][: max(1, most)]
    count, channels, height, width = cells.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = torch.cat([cells, cells.new_full((rows * columns - count, channels, height, width), 255)])
    grid = cells.view(rows, columns, channels, height, width).permute(0, 3, 1, 4, 2)
    return PIL.Image.fromarray(grid.reshape(rows * height, columns * width, channels).squeeze(2).numpy())
