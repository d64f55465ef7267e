"""Prove that all processes take part in one run: the same settings, code, data and folder."""

import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from accel_train.base.errors import UserError, shortlist
from accel_train.base.files import sha256
from accel_train.config.conversion import flag_name, flatten, public_fields
from accel_train.config.layers import describe
from accel_train.config.schema import Config
from accel_train.config.task_lookup import task_file, task_name
from accel_train.config.traits import ONE_OFF, PER_MACHINE, with_trait
from accel_train.data.contents import differing
from accel_train.data.sample_fingerprints import sets_that_vary, take_fingerprints
from accel_train.data.splits import Splits
from accel_train.data.train_loader import TrainLoader
from accel_train.runtime.collectives import Peers
from accel_train.runtime.resource_errors import DISK_ERRORS
from accel_train.storage import own_files
from accel_train.storage.records import Fingerprint, Identity
from accel_train.task import Task

SECONDS_TO_SEE_A_FILE = 15.0
"""A network file system may show a new file late."""
SORT = "Sort whatever comes from a set or a folder listing, like sorted(set(names))."


def require_same(values: dict[str, Any], peers: Peers, fix: str) -> None:
    """Collective. Refuse if any process has other values than the first."""
    first, *others = peers.gather(values)
    for rank, other in enumerate(others, 1):
        if names := [name for name in first | other if repr(first.get(name)) != repr(other.get(name))]:
            lines = "".join(f"\n  {name}: {first.get(name)!s:.60} and {other.get(name)!s:.60}" for name in names[:12])
            raise UserError(f"Processes 0 and {rank} differ in:{lines}\n{fix}")


def require_same_settings(task: Task, config: Config, peers: Peers) -> None:
    """Collective. Paths may differ by machine: what they lead to is compared later."""
    if peers.count == 1:
        return
    paths = [f"task.{name}" for name in public_fields(task) if isinstance(getattr(task, name), Path)]
    own = {"recipe", *paths, *with_trait(config, PER_MACHINE)}
    values = {flag_name(name): value for name, value in flatten(describe(task, config)).items() if name not in own}
    values |= {flag_name(name): bool(getattr(config, name)) for name in (*with_trait(Config, ONE_OFF), "init_from")}
    file = task_file(type(task))
    values |= {"the task": task_name(type(task)), "the checksum of the task's file": file and sha256(file)[:12]}
    if config.distributed.exact_sum:
        values["the number of threads"] = torch.get_num_threads()
    require_same(values, peers, "Give every machine the same command and the same code.")


def agreed_fingerprints(
    data: Splits, loader: TrainLoader, device: torch.device, peers: Peers, earlier: Identity | None
) -> dict[str, Fingerprint]:
    """Collective. The data's fingerprints, without those of sets that give other samples at each read."""
    with peers.alone():
        own = take_fingerprints(data, loader, device)
    peers.wait()
    everyone = peers.gather(own)
    stored = earlier.get("prints", {}) if earlier else {}
    if not any(differing(everyone[0], other) for other in (*everyone[1:], stored)):
        return everyone[0]
    with peers.alone():
        varying = sets_that_vary(data, loader, device)
    peers.wait()
    random = set[str]().union(*peers.gather(varying))
    first = {name: found for name, found in everyone[0].items() if name not in random}
    for rank, other in enumerate(everyone):
        if names := differing(first, other):
            raise UserError(
                f"Processes 0 and {rank} have different data: {shortlist(names, 4)}. {SORT} "
                "Give every machine the same files, and do not look at the rank in build_data."
            )
    return first


def require_shared_folder(folder: Path, peers: Peers) -> None:
    """Collective. Every process must see a file that the first has just made: a copy of the folder would not."""
    with ExitStack() as cleanup:
        path = peers.on_main(lambda: _probe(folder, cleanup))
        deadline = time.monotonic() + SECONDS_TO_SEE_A_FILE
        while path and not (folder / path).exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        sights = peers.gather(not path or (folder / path).exists())
    if not all(sights):
        raise UserError(
            f"Process {sights.index(False)} does not see the files that the first one writes to the folder {folder}. "
            "Every process needs the same --out, on a shared file system: a copy of it will not do."
        )


def _probe(folder: Path, cleanup: ExitStack) -> str | None:
    """Do once what a checkpoint needs of the file system, and give the path of the file that is left of it."""
    try:
        scratch = cleanup.enter_context(own_files.scratch_folder(folder / "probe"))
        own_files.try_file_system(scratch, name := uuid.uuid4().hex)
        return str((scratch / name).relative_to(folder))
    except OSError as error:
        if error.errno in DISK_ERRORS:  # a finished run needs no room, and any other says so itself
            return None
        raise UserError(
            f"The file system of {folder} cannot write, flush, shorten and rename files ({error.strerror}), "
            "which checkpoints need. Put --out on another one, and mirror it with --checkpoint.remote."
        ) from None
