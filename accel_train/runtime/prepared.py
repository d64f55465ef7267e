"""What a copy of the loop has prepared or registered with the Accelerator, which checkpoints must carry."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from accelerate import Accelerator

from accel_train.base.accelerate_private import Kind, given_to
from accel_train.base.errors import UserError
from accel_train.base.fingerprints import sum_of_bits
from accel_train.base.hazards import Hazard, refuse

KINDS: tuple[Kind, ...] = ("models", "optimizers", "schedulers", "custom_objects")


class SavedApart:
    """Marks the run's own model and optimizer. They are large, so a thread writes them from a snapshot."""


class Prepared:
    """The loop's own additions, by kind, as they stand when the checkpoint is restored."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._lists = [given_to(accelerator, kind) for kind in KINDS]
        self._counts, self.by_kind = list(map(len, self._lists)), self._find()
        self._loaders = given_to(accelerator, "dataloaders")
        self._constant: dict[Any, list[int]] = {}
        """Frozen models that came late, with their fingerprints. A resume builds them again."""

    def _find(self) -> dict[Kind, list[Any]]:
        found = {kind: list(given_to(self._accelerator, kind)) for kind in KINDS}
        # Without DDP's wrapper, whose prefix on every name would tie a checkpoint to several processes.
        found["models"] = [self._accelerator.unwrap_model(m, keep_torch_compile=False) for m in found["models"]]
        return {
            kind: [i for i in items if not isinstance(_inner(kind, i), SavedApart)] for kind, items in found.items()
        }

    def class_names(self) -> dict[str, list[str]]:
        return {kind: [class_name(kind, item) for item in items] for kind, items in self.by_kind.items() if items}

    def refuse_late_additions(self) -> None:
        if (counts := list(map(len, self._lists))) == self._counts:
            return
        self._counts = counts
        for kind, items in self._find().items():
            for item in (item for item in items if not any(item is known for known in self.by_kind[kind])):
                if kind != "models" or any(parameter.requires_grad for parameter in item.parameters()):
                    raise _too_late(kind, item)
                self._constant.setdefault(item, _fingerprint(item))

    def refuse_changed_constants(self) -> None:
        for model, fingerprint in self._constant.items():
            if _fingerprint(model) != fingerprint:
                raise _too_late("models", model)

    def refuse_unsaved_loader(self, rules: int, is_never_saved: bool) -> None:
        """Between two steps. One that is read to its end each time has no place to lose."""
        if self._loaders and not is_never_saved and self._accelerator.gradient_state.in_dataloader:
            hazard = Hazard(
                "loop",
                "The loop is partway through a DataLoader that it has prepared, whose place no checkpoint holds.",
                "Give that data to build_data as a second named training set, or choose its samples by progress.step.",
            )
            refuse(rules, hazard)


def _too_late(kind: Kind, item: Any) -> UserError:
    return UserError(
        f"The loop gave a {class_name(kind, item)} to the Accelerator after checkpoints.restore(), so a resume would "
        "not bring its state back. Prepare or register it before that line."
    )


def _fingerprint(model: Any) -> list[int]:
    return [int(sum_of_bits(tensor)) for tensor in (*model.parameters(), *model.buffers())]


def is_prepared(accelerator: Accelerator, optimizer: Any) -> bool:
    return any(prepared.optimizer is optimizer for prepared in given_to(accelerator, "optimizers"))


def class_name(kind: Kind, item: Any) -> str:
    return type(_inner(kind, item)).__name__


def _inner(kind: Kind, item: Any) -> Any:
    return item.optimizer if kind == "optimizers" else item.scheduler if kind == "schedulers" else item


@contextmanager
def holding_only(accelerator: Accelerator, by_kind: Mapping[Kind, list[Any]], with_scaler: bool) -> Iterator[None]:
    """Within it, `save_state` and `load_state` see these objects and no others."""
    kinds: tuple[Kind, ...] = (*KINDS, "dataloaders")
    held = {kind: list(given_to(accelerator, kind)) for kind in kinds}
    scaler, step = accelerator.scaler, accelerator.step
    for kind in kinds:
        given_to(accelerator, kind)[:] = by_kind.get(kind, [])
    accelerator.scaler = scaler if with_scaler else None
    try:
        yield
    finally:
        for kind, items in held.items():
            given_to(accelerator, kind)[:] = items
        accelerator.scaler, accelerator.step = scaler, step
