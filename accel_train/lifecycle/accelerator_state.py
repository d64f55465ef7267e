"""Save and restore, through `save_state` and `load_state`, whatever a copy of the loop has given to the Accelerator."""

import io
import logging
import pickle
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import RNG_STATE_NAME
from torch import nn

from accel_train.base.accelerate_private import Kind, given_to
from accel_train.base.errors import UserError, shortlist
from accel_train.context import Run
from accel_train.runtime.prepared import KINDS, Prepared, class_name, holding_only
from accel_train.storage.checkpoints import SCALER, Checkpoint
from accel_train.storage.plain_pickles import disk_errors_shown, refusing_code, require_plain

log = logging.getLogger(__name__)

SAVED_APART: tuple[Kind, ...] = ("models", "optimizers")
"""The first file of each of these kinds is the run's own, which comes from the snapshot."""


class _Placeholder(nn.Module):
    """Keeps a place in Accelerate's numbering of files, and saves and loads nothing."""

    def load_state_dict(self, *_: Any, **__: Any) -> Any:
        return [], []


def _numbered(by_kind: dict[Kind, list[Any]]) -> dict[Kind, list[Any]]:
    return {
        kind: [_Placeholder(), *items] if items and kind in SAVED_APART else items for kind, items in by_kind.items()
    }


def refuse_what_cannot_be_saved(run: Run, prepared: Prepared) -> None:
    for kind in ("optimizers", "schedulers", "custom_objects"):
        for item in prepared.by_kind[kind]:
            owner, saved = f"The state_dict() of the {class_name(kind, item)}", io.BytesIO()
            try:
                torch.save(item.state_dict(), saved)
            except (AttributeError, TypeError, pickle.PicklingError) as error:
                raise UserError(f"{owner} cannot be saved: {error}. Keep tensors, numbers and strings in it.") from None
            require_plain(io.BytesIO(saved.getvalue()), owner)
    if prepared.by_kind["optimizers"] and run.accelerator.scaler is not None:
        raise UserError(
            "A second prepared optimizer does not work with --precision fp16: Accelerate would unscale its gradients "
            "twice. Use bf16, or return both optimizers from the task's build_optimizer."
        )
    if run.config.distributed.exact_sum and prepared.by_kind["optimizers"]:
        raise UserError(
            "--distributed.exact-sum does not cover a second prepared optimizer. Make its parameters part of the "
            "task's model, and return both optimizers from build_optimizer."
        )
    if given_to(run.accelerator, "dataloaders"):
        log.warning(
            "A DataLoader that the loop has prepared starts from its beginning at each resume: its place is not saved."
        )


def save_accelerator_state(run: Run, prepared: Prepared, folder: Path) -> None:
    """On every process, since hooks of the user's may be collective. The main one writes."""
    with holding_only(run.accelerator, _numbered(prepared.by_kind), with_scaler=run.peers.is_main), disk_errors_shown():
        run.accelerator.save_state(str(folder))
    (folder / f"{RNG_STATE_NAME}_{run.peers.rank}.pkl").unlink(missing_ok=True)  # generators are seeded by step
    for pattern in ("optimizer_*.bin", "scheduler*.bin", "custom_checkpoint_*.pkl") if run.peers.is_main else ():
        for file in folder.glob(pattern):
            require_plain(file, f"The state that the loop gave to the Accelerator ({file.name})")


def load_accelerator_state(run: Run, prepared: Prepared, checkpoint: Checkpoint) -> None:
    stored, own = checkpoint.manifest["prepared"], prepared.class_names()
    if stored is None and own:
        log.warning(f"{checkpoint.path} was written without the state of {_listed(own)}, which starts afresh.")
    elif stored is not None and stored != own and not run.config.accept_changes:
        raise UserError(
            f"{checkpoint.path} holds the state of {_listed(stored)}, and this loop gives the Accelerator "
            f"{_listed(own)}. Prepare and register the same things in the same order, before checkpoints.restore(). "
            "Or add --accept-changes: what matches is restored, and the rest starts afresh."
        )
    matched: dict[Kind, list[Any]] = {kind: [] for kind in KINDS}
    for kind in KINDS:
        unmatched = list(prepared.by_kind[kind])
        for name in (stored or {}).get(kind, []):
            place = next((n for n, item in enumerate(unmatched) if class_name(kind, item) == name), None)
            matched[kind].append(_Placeholder() if place is None else unmatched.pop(place))
    with_scaler = SCALER in checkpoint.manifest["files"]
    with holding_only(run.accelerator, _numbered(matched), with_scaler), refusing_code(checkpoint.path):
        # Through the host, or optimizers' step counts would land on a GPU, and be waited for at each step.
        run.accelerator.load_state(str(checkpoint.path), map_location="cpu")


def _listed(by_kind: dict[str, list[str]]) -> str:
    return shortlist(name for names in by_kind.values() for name in names) or "nothing else"
