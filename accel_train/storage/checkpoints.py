"""Checkpoint folders: written beside their final name, checksummed, renamed, verified and thinned out."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_train.base.errors import UserError
from accel_train.base.files import check_format, partial_path, sha256, sync
from accel_train.runtime.shards import Shards
from accel_train.storage import layout, own_files
from accel_train.storage.notes import NOTE_NAME
from accel_train.storage.plain_pickles import load_pickle
from accel_train.storage.records import Manifest, manifest_from_format_1
from accel_train.storage.weights import FROM_IDENTITY, WeightsInfo, read_weights

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT = 2
CHECKSUMS = "checksums.sha256"
MANIFEST = "state.json"
NAME = re.compile(r"step-(\d{8,})")
HISTORY_PART = re.compile(r"metrics-\d+\.part")
SHARD_MARK = "__shard__"
FILE_NAME = r"\w[\w.-]*(?:/\w[\w.-]*)*"
OPTIMIZER, SCALER, PROCESSES = "optimizer.bin", "scaler.pt", "processes.pt"


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step-*") if NAME.fullmatch(path.name)]
    return sorted(found, key=lambda path: step_of(path.name))


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def info(self) -> WeightsInfo:
        identity: Any = self.manifest["identity"]
        return WeightsInfo(
            **self.manifest["weights"], **{key: identity[key] for key in FROM_IDENTITY if key in identity}
        )

    def sharded(self, part: str) -> Any:
        """`model`, `ema`, `evaluated` or `optimizer` of a sharded checkpoint; None for a whole one."""
        count = self.manifest["shards"]
        shards = [load_pickle(self.path / shard_name(rank, count)).get(part) for rank in range(count)]
        return _merge(shards) if shards else None

    def weights(self, part: str = "model") -> dict[str, Any]:
        file = self.path / f"{part}.safetensors"
        return self.sharded(part) or (read_weights(file)[0] if file.exists() else {})

    def evaluation_weights(self, with_ema: bool = True) -> dict[str, Any]:
        """The weights to use: those of an optimizer's evaluation mode if it has one, and then the EMA's."""
        return self.weights() | self.weights("evaluated") | (self.weights("ema") if with_ema else {})


def shard_name(rank: int, count: int) -> str:
    return f"shard-{rank:05d}-of-{count:05d}.pt"


def _merge(trees: list[Any]) -> Any:
    if not isinstance(trees[0], dict):
        return trees[0]
    if SHARD_MARK in trees[0]:
        return Shards([tree[SHARD_MARK] for tree in trees])
    return {key: _merge([tree[key] for tree in trees]) for key in trees[0]}


def receipt_of(shard: Path) -> Path:
    """Where a process leaves its shard's checksum once that is whole, so that no other needs to read it."""
    return shard.with_name(f"{shard.name}.sha256")


def commit(path: Path, manifest: Manifest, checksums: Mapping[str, str]) -> None:
    """Turn the files in the partial folder of `path` into a checkpoint. `checksums` are those known already."""
    partial, known = partial_path(path), dict(checksums)
    for name in (shard_name(rank, manifest["shards"]) for rank in range(manifest["shards"])):
        known[name] = receipt_of(partial / name).read_text()
        own_files.discard_scratch(path, receipt_of(partial / name).name)
    files = sorted([*(file.relative_to(partial).as_posix() for file in partial.rglob("*") if file.is_file()), MANIFEST])
    if odd := [name for name in files if not re.fullmatch(FILE_NAME, name, re.ASCII)]:
        raise ValueError(f"a hook of save_state wrote {odd[0]!r}; name files with letters, digits, . - and _ only")
    stored = {**manifest, "format_version": CHECKPOINT_FORMAT, "files": files}
    (partial / MANIFEST).write_text(json.dumps(stored, indent=2))
    (partial / CHECKSUMS).write_text(
        "".join(f"{known.get(name) or sha256(partial / name)}  {name}\n" for name in files)
    )
    for file in (*partial.rglob("*"), partial):
        sync(file)
    own_files.put_in_place(partial, path)
    sync(path.parent)


def parse_checksums(text: bytes) -> dict[str, str]:
    """Empty unless every byte is in its place."""
    pattern = rb"([0-9a-f]{64})  (%s)\n" % FILE_NAME.encode()
    lines = [re.fullmatch(pattern, line) for line in text.splitlines(keepends=True)]
    return {line[2].decode(): line[1].decode() for line in lines if line} if all(lines) else {}


def read_checksums(path: Path) -> dict[str, str]:
    return parse_checksums((path / CHECKSUMS).read_bytes())


def checksums_of_shards(folder: Path, rank: int, processes: int) -> dict[Path, str]:
    """Of this process's share of the newest checkpoint's shards: its own, if the number of processes is the same."""
    shards = [shard for newest in list_checkpoints(folder)[-1:] for shard in sorted(newest.glob("shard-*.pt"))]
    return {shard: sha256(shard) for shard in shards[rank::processes]}


def find_damage(path: Path, known: Mapping[Path, str] | None = None) -> str | None:
    """`known` holds checksums that other processes have just taken."""
    if not (path / CHECKSUMS).is_file():
        return f"{CHECKSUMS} is missing"
    checksums = read_checksums(path)
    for name, checksum in checksums.items():
        if HISTORY_PART.fullmatch(name):  # checkpoints share these, so one flaw must not condemn them all
            continue
        if not (path / name).is_file():
            return f"{name} is missing"
        if (known or {}).get(path / name) != checksum and sha256(path / name) != checksum:
            return f"{name} is cut short or altered"
    if MANIFEST not in checksums or read_manifest(path)["files"] != sorted(checksums):
        return f"{CHECKSUMS} is cut short or altered"
    return None


def read_manifest(path: Path) -> Manifest:
    manifest = json.loads((path / MANIFEST).read_bytes())
    check_format(path, manifest.get("format_version"), CHECKPOINT_FORMAT)
    return manifest_from_format_1(manifest) if manifest["format_version"] == 1 else manifest


def open_checkpoint(path: Path) -> Checkpoint:
    if not (path / MANIFEST).exists() and not (path / CHECKSUMS).exists():
        known = [found.name for found in list_checkpoints(path.parent) + list_checkpoints(path / layout.CHECKPOINTS)]
        raise UserError(
            f"{path} is not a checkpoint. Name a folder like checkpoints/{' or '.join(known or ['step-00000040'])}."
        )
    if damage := find_damage(path):
        raise UserError(f"The checkpoint {path} is damaged: {damage}. Name another one.")
    return Checkpoint(path, read_manifest(path))


def set_damaged_aside(path: Path, damage: str) -> None:
    kept = own_files.mark_as_damaged(path)
    log.warning(f"The checkpoint {path} is damaged: {damage}. It is set aside as {kept.name}.")


def newest_whole(folder: Path, known: Mapping[Path, str] | None = None) -> Checkpoint | None:
    """Newer, damaged ones are set aside. If all are damaged they stay, so that each launch meets the same error."""
    damaged: dict[Path, str] = {}
    for path in reversed(list_checkpoints(folder)):
        if damage := find_damage(path, known):
            damaged[path] = damage
            continue
        for other, cause in damaged.items():
            set_damaged_aside(other, cause)
        return Checkpoint(path, read_manifest(path))
    if damaged:
        causes = "".join(f"\n  {path.name}: {cause}" for path, cause in damaged.items())
        raise UserError(
            f"Every checkpoint in {folder} is damaged:{causes}\n"
            "Restore one from a backup, or add --fresh to set this run aside and start over."
        )
    return None


def remove_partials(run_folder: Path) -> None:
    """What a killed launch was writing."""
    for name in (*layout.OWN_NAMES, "exports"):
        own_files.discard_scratch(run_folder / name)
    for path in (run_folder / layout.CHECKPOINTS).glob(".*.partial"):
        name = path.name.removeprefix(".").removesuffix(".partial")
        if NAME.fullmatch(name) or NOTE_NAME.fullmatch(name):
            own_files.discard_scratch(path.with_name(name))
