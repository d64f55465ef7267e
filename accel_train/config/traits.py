"""What the toolkit must know of a setting besides its type, written on its field: `Annotated[int, POSITIVE, FREE]`."""

import dataclasses
import enum
import typing
from typing import Any


class Trait(enum.Enum):
    POSITIVE = "above 0"
    NOT_NEGATIVE = "0 or more"
    FREE = "leaves the weights as they are, up to rounding, so it may change on a resume"
    PICKS_BEST = "free, unless --eval.best is set"
    COMPARED_APART = "a resume compares what follows from it, and not its value"
    ONE_OFF = "asks for something once; a stored config that kept it would set its own run aside"
    LENGTH = "the run's length in one unit; it replaces the others"
    INTERVAL = "an interval in one unit; it replaces the others of its group"
    WHOLE_RUN = "no phase may set it"
    OF_LAUNCH = "belongs to a machine or a folder, so --eval-only does not take it from a stored run"
    PER_MACHINE = "may differ between the processes of one launch"
    COMMON = "shown by a plain --help"


(
    POSITIVE,
    NOT_NEGATIVE,
    FREE,
    PICKS_BEST,
    COMPARED_APART,
    ONE_OFF,
    LENGTH,
    INTERVAL,
    WHOLE_RUN,
    OF_LAUNCH,
    PER_MACHINE,
    COMMON,
) = Trait

_ANNOTATIONS: dict[type, dict[str, Any]] = {}


def annotations_of(settings: Any) -> dict[str, Any]:
    """The annotation of each setting of a dataclass and of its groups, by dotted path."""
    cls = settings if isinstance(settings, type) else type(settings)
    if cls not in _ANNOTATIONS:
        annotated, bare = typing.get_type_hints(cls, include_extras=True), typing.get_type_hints(cls)
        found = {}
        for name in (field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")):
            found[name] = annotated[name]
            if dataclasses.is_dataclass(bare[name]):
                found |= {f"{name}.{path}": kind for path, kind in annotations_of(bare[name]).items()}
        _ANNOTATIONS[cls] = found
    return _ANNOTATIONS[cls]


def with_trait(settings: Any, *traits: Trait) -> list[str]:
    """The dotted paths of the settings, and of the groups, that have any of these traits."""
    return [
        path
        for path, kind in annotations_of(settings).items()
        if any(trait in getattr(kind, "__metadata__", ()) for trait in traits)
    ]
