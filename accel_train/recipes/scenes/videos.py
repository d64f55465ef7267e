"""Take sharp frames from a video, upright and in ordinary colours."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from tqdm import tqdm

from accel_train import UserError, import_extra
from accel_train.recipes.scenes.captures import save_image

JUDGED_AT = 480
"""The longer side at which sharpness is measured: noise is gone there, and blur still shows."""
HDR_TRANSFERS, WIDE_PRIMARIES = (16, 18), (9, 11, 12)
"""By the numbers of H.273: PQ and HLG; BT.2020, DCI-P3 and Display P3."""


def copy_sharp_frames(video: Path, images: Path, longest_side: int, count: int) -> None:
    """Cut the video into `count` stretches of equal time, and take the sharpest frame of each."""
    judged = [(frame.time, _sharpness(frame)) for frame in _frames(video, "Judging frames")]
    stretches, sharpest = _stretch_of_each([time for time, _ in judged], count), {}
    for number in sorted(range(len(judged)), key=lambda number: (judged[number][1], -number)):
        sharpest[stretches[number]] = number
    chosen, conversion = set(sharpest.values()), _Conversion()
    for number, frame in enumerate(_frames(video, "Saving frames")):
        if number in chosen:
            save_image(conversion.as_shown(frame), images / f"{number:06d}.jpg", longest_side)
    print(f"Took the {len(chosen)} sharpest of {len(judged):,} frames, spread over the video.")


def _stretch_of_each(seconds: list[float | None], count: int) -> list[int]:
    """A phone lowers its frame rate in the dark. A bare stream has no times, and counts as even."""
    if len(seconds) <= count:
        return list(range(len(seconds)))
    times = np.array(seconds, np.float64)
    if not (np.diff(times) > 0).all():
        times = np.arange(len(times), dtype=np.float64)
    gap = np.median(np.diff(times))
    return list(map(int, count * (times - times[0] + gap / 2) / (times[-1] - times[0] + gap)))


class _Conversion:
    """FFmpeg's filters, which are kept while the frames need the same: a table for HDR takes a while to make."""

    def __init__(self) -> None:
        self._needs: Any = None

    def as_shown(self, frame: Any) -> PIL.Image.Image:
        filters = [_to_srgb(frame), ("format", "rgb24"), *_turns(frame)]
        if (needs := (frame.width, frame.height, frame.format.name, filters)) != self._needs:
            self._needs, self._graph = needs, import_extra("av.filter", "video", "Reading a video").Graph()
            source = self._graph.add_buffer(
                width=frame.width,
                height=frame.height,
                format=frame.format,
                time_base=frame.time_base or Fraction(1, 30),
            )
            self._graph.link_nodes(source, *(self._graph.add(*each) for each in filters), self._graph.add("buffersink"))
            self._graph.configure()
        self._graph.vpush(frame)
        return PIL.Image.fromarray(self._graph.vpull().to_ndarray())


def _to_srgb(frame: Any) -> tuple[str, str]:
    """An ordinary video's values stay as they are, which is how players show them."""
    options = "flags=bicubic+accurate_rnd+full_chroma_int"
    if frame.color_trc in HDR_TRANSFERS:
        options += ":out_transfer=iec61966-2-1"
    if frame.color_trc in HDR_TRANSFERS or frame.color_primaries in WIDE_PRIMARIES:
        options += ":out_primaries=bt709:intent=relative_colorimetric"
    return "scale", options


def _turns(frame: Any) -> list[tuple[str, ...]]:
    """A phone stores its frames as the sensor lies, with a matrix that turns them, and may mirror them too."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return []
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    turns: list[tuple[str, ...]] = []
    if abs(b) > abs(a):
        turns, a, d = [("transpose", "cclock_flip")], c, b  # which only swaps the axes
    return turns + [(flip,) for flip, sign in (("hflip", a), ("vflip", d)) if sign < 0]


def _frames(video: Path, doing: str) -> Iterator[Any]:
    av = import_extra("av", "video", "Reading a video")
    try:
        # As a file and with no protocols, so that a playlist cannot lead FFmpeg to other files or to the network.
        with video.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            yield from tqdm(container.decode(stream), doing, stream.frames or None, leave=False, disable=None)
    except (av.FFmpegError, IndexError, OSError) as error:
        reason = getattr(error, "strerror", None) or "it has no picture"
        raise UserError(
            f"Cannot read {video} as a video ({reason}). Give a whole video, or a folder of photos."
        ) from None


def _sharpness(frame: Any) -> float:
    """The variance of the Laplacian."""
    shrink = max(1, max(frame.width, frame.height) / JUDGED_AT)
    small = frame.reformat(int(frame.width / shrink), int(frame.height / shrink), "gray", interpolation="AREA")
    grey = small.to_ndarray().astype(np.float32)
    return float((np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]).var())
