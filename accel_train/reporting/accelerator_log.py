"""Make `accelerator.log` reach all that the run writes."""

from collections.abc import Callable, Mapping
from typing import Any

from accelerate.tracking import GeneralTracker

from accel_train.base.errors import UserError
from accel_train.media import Media, Text


class RunTracker(GeneralTracker):
    """The tracker that the run's Accelerator has. Accelerate calls it on the main process only."""

    name, requires_logging_directory, tracker = "accel-train", False, None

    def __init__(self, write: Callable[[Mapping[str, Any], int | None], object]) -> None:
        super().__init__()
        self._write = write

    def log(self, values: dict[str, Any], step: int | None = None, **_: Any) -> None:
        self._write(values, step)


def numbers_and_media(values: Mapping[str, Any], prefix: str = "") -> tuple[dict[str, Any], dict[str, Media]]:
    """Sort what is logged. A nested dict gives names like `outer/inner`."""
    numbers: dict[str, Any] = {}
    media: dict[str, Media] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if name in ("step", "phase"):  # every record has these of its own
            name = f"logged_{name}"
        if isinstance(value, Mapping):
            inner_numbers, inner_media = numbers_and_media(value, f"{name}/")
            numbers, media = numbers | inner_numbers, media | inner_media
        elif isinstance(value, Media | str):
            media[name] = Text(value) if isinstance(value, str) else value
        else:
            try:
                numbers[name] = (
                    value if type(value) is int else float(value.item() if hasattr(value, "item") else value)
                )
            except (TypeError, ValueError, RuntimeError):
                raise UserError(
                    f"Cannot log {name!r}, which is {value!r:.80}. "
                    "Give one number, a string, or media like accel_train.Image."
                ) from None
    return numbers, media
