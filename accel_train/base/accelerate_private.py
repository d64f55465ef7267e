"""Every private name of Accelerate that we use. `tests/base/test_private_names.py` tests each."""

from typing import Any, Literal

from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState

Kind = Literal["models", "optimizers", "schedulers", "dataloaders", "custom_objects"]


def given_to(accelerator: Accelerator, kind: Kind) -> list[Any]:
    """The accelerator's own list of what was prepared or registered, from which `save_state` and `load_state` work."""
    return getattr(accelerator, f"_{kind}")


def shared_state(cls: type[AcceleratorState | GradientState | PartialState]) -> dict[str, Any]:
    """The one dict that all instances of the class share, in the whole process."""
    return cls._shared_state


def forget_autocast(model: Any) -> None:
    """`prepare` keeps bound methods on the model. In that reference cycle, it would wait for a full collection."""
    for name in ("forward", "_original_forward"):
        vars(model).pop(name, None)
