"""Save and restore, through `save_state` and `load_state`, whatever a copy of the loop has given to the Accelerator."""

import io
import logging
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import RNG_STATE_NAME
from torch import nn

from accel_train.base.accelerate_private import Kind
from accel_train.base.errors import UserError, shortlist
from accel_train.base.files import partial_path
from accel_train.base.refused_pairs import refuse_pairs
from accel_train.context import Run
from accel_train.runtime.accelerator import multiply_loss_scale
from accel_train.runtime.prepared import KINDS, Prepared, class_name, holding_only
from accel_train.storage import own_files
from accel_train.storage.checkpoints import PROCESSES, SCALER, Checkpoint
from accel_train.storage.plain_pickles import disk_errors_shown, load_pickle, refusing_code, require_plain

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


@contextmanager
def _views_copied(models: list[nn.Module]) -> Iterator[None]:
    """cuDNN makes an LSTM's parameters views of one buffer. safetensors would take them for ties, and keep one."""

    def copy_views(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.nbytes < value.untyped_storage().nbytes():
                state[name] = value.clone()

    with ExitStack() as hooks:
        for model in models:
            hooks.enter_context(model.register_state_dict_post_hook(copy_views))
        yield


def refuse_what_cannot_be_saved(run: Run, prepared: Prepared) -> None:
    for kind in ("optimizers", "schedulers", "custom_objects"):
        for item in prepared.by_kind[kind]:
            owner, saved = f"The state_dict() of the {class_name(kind, item)}", io.BytesIO()
            try:
                torch.save(item.state_dict(), saved)
            except (AttributeError, TypeError, pickle.PicklingError) as error:
                raise UserError(f"{owner} cannot be saved: {error}. Keep tensors, numbers and strings in it.") from None
            require_plain(io.BytesIO(saved.getvalue()), owner)
    if prepared.by_kind["optimizers"]:
        refuse_pairs(
            {
                "second optimizer in fp16": run.accelerator.scaler is not None,
                "exact sum with second optimizer": run.config.distributed.exact_sum,
            }
        )


def save_accelerator_state(run: Run, prepared: Prepared, checkpoint: Path) -> None:
    """On every process, since hooks of the user's may be collective. The main one writes."""
    folder = partial_path(checkpoint)
    holding = holding_only(run.accelerator, _numbered(prepared.by_kind), with_scaler=run.peers.is_main)
    with holding, disk_errors_shown(), _views_copied(prepared.by_kind["models"]):
        run.accelerator.save_state(str(folder))
    own_files.discard_scratch(checkpoint, f"{RNG_STATE_NAME}_{run.peers.rank}.pkl")  # generators are seeded by step
    if not run.peers.is_main:
        return
    for pattern in ("optimizer_*.bin", "scheduler*.bin", "custom_checkpoint_*.pkl"):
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
    holding = holding_only(run.accelerator, _numbered(matched), with_scaler)
    with holding, refusing_code(checkpoint.path), _views_copied(prepared.by_kind["models"]):
        # Through the host, or optimizers' step counts would land on a GPU, and be waited for at each step.
        run.accelerator.load_state(str(checkpoint.path), map_location="cpu")
    if with_scaler and run.accelerator.scaler is not None:
        multiply_loss_scale(run.accelerator, len(load_pickle(checkpoint.path / PROCESSES)) / run.peers.count)


def _listed(by_kind: dict[str, list[str]]) -> str:
    return shortlist(name for names in by_kind.values() for name in names) or "nothing else"
