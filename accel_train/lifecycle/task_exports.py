"""The files that a task writes at the end: into a scratch folder first, and from there into the run's."""

import copy
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import nn

from accel_train.base.atomic_files import scratch_folder, unused_path
from accel_train.base.errors import UserError
from accel_train.context import Run
from accel_train.evaluation.inference import inference
from accel_train.media import Media
from accel_train.model.exporting import load_model
from accel_train.storage import layout
from accel_train.storage.run_folder import read_record, update_record

log = logging.getLogger(__name__)


def with_whole_model(run: Run, model: nn.Module, weights: Path, use: Callable[[nn.Module], None]) -> None:
    """Collective; the main process calls `use`. A sharded model fits no device, so it is loaded from `weights`."""
    if run.built.sharded_root is None:
        with inference(run, model):
            run.peers.on_main(lambda: use(model))
    else:
        with torch.no_grad():
            run.peers.on_main(lambda: use(load_model(weights, copy.copy(run.task))))


def collect_exports(
    run: Run, method: Callable[[nn.Module, Path], Mapping[str, Media] | None], model: nn.Module
) -> Mapping[str, Media]:
    run.seed("export")
    with scratch_folder(run.folder / "exports") as scratch:
        media = method(model, scratch)
        for path in sorted(scratch.iterdir()):
            if path.name in layout.OWN_NAMES:
                raise UserError(
                    f"{method.__name__} wrote {path.name}, a name that the run itself uses. Choose another."
                )
            move_export(path, run.folder)
    return media or {}


def move_export(source: Path, folder: Path) -> None:
    """It replaces an earlier export of this run, and never a file of the user's."""
    exports, target = read_record(folder).get("exports", []), folder / source.name
    if source.name not in exports and os.path.lexists(target):
        target = unused_path(target.with_name(f"exported-{source.name}"))
        log.warning(f"{folder / source.name} is not this run's, so the export goes to {target}.")
    update_record(folder, exports=sorted({*exports, target.name}))
    if target.is_dir():
        shutil.rmtree(target)
    source.replace(target)
