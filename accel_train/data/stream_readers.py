"""Compare what the readers of a stream see: the same samples if the run splits it, and others if it splits itself."""

import itertools
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from typing import Any, NamedTuple

from accel_train.base.batches import leaves_of
from accel_train.base.hazards import Hazard, refuse
from accel_train.base.seeding import generators_kept, seed_generators
from accel_train.base.torch_private import tell_worker_info
from accel_train.data.contents import are_alike, fingerprint_of_batch
from accel_train.data.splits import Splits, is_stream, redrawn_in
from accel_train.data.train_loader import TrainLoader
from accel_train.data.workers import load_in_order
from accel_train.runtime.collectives import Peers
from accel_train.storage.records import Fingerprint

SAMPLES = 32


class Reading(NamedTuple):
    samples: list[list[Fingerprint]]
    """For each of the stream's first samples, a fingerprint of each of its fields."""
    error: str = ""


def compare_readers(data: Splits, loader: TrainLoader, peers: Peers, sets: dict[str, Any], rules: int) -> None:
    """Collective. `sets` are those that this launch reads."""
    workers = loader.config.workers
    if peers.count * max(1, workers) == 1:
        return
    for name, stream in sets.items():
        if not is_stream(stream):
            continue
        is_trained_on = name in data.train
        if data.splits_itself:
            # Training seeds each reader in its own way, so a stream that draws its samples needs no splitting.
            first_seed = peers.rank * max(1, workers) if is_trained_on else None
            own = _read_in_workers(partial(_read_own_part, stream, workers > 0, first_seed), max(1, workers))
            hazard = _judge_parts(name, _of_all(own, peers), is_trained_on)
        else:
            with nullcontext() if is_trained_on or workers else peers.alone():  # as evaluation reads it
                own = _read_in_workers(lambda *_, stream=stream: _read(stream, seed=0), 2)
            hazard = _judge_copies(name, _of_all(own, peers), has_shards=is_trained_on and loader.shards > 1)
        if hazard:
            refuse(rules, hazard)


def _of_all(own: list[Reading], peers: Peers) -> list[Reading]:
    peers.wait()
    return [reading for readings in peers.gather(own) for reading in readings]


def _judge_copies(name: str, readings: list[Reading], has_shards: bool) -> Hazard | None:
    """Each process has read it twice."""
    if not all(map(_are_same_samples, readings[::2], readings[1::2])):
        if has_shards:  # there each reader has a shard of its own
            return None
        cause = "gives other samples to each reader, as a shuffle with its own generator does"
    elif not all(_are_same_samples(readings[0], reading) for reading in readings):
        cause = "gives each process other samples"
    else:
        return None
    return Hazard(
        "data",
        f"The {name} stream {cause}. The run splits it over processes and workers too, so samples would be missed.",
        "If it splits itself by process and worker, give Data(splits_itself=True). If not, seed it alike for all.",
    )


def _judge_parts(name: str, readings: list[Reading], is_trained_on: bool) -> Hazard | None:
    with_samples = [reading for reading in readings if reading.samples]
    idle = [reading for reading in readings if not reading.samples and (is_trained_on or reading.error)]
    if with_samples and idle:
        return Hazard(
            "data",
            f"{len(idle)} of the {len(readings)} readers of the {name} stream get no sample{idle[0].error}.",
            "Give it at least a shard for each process and worker, or use fewer --workers."
            + ("" if is_trained_on else " Or let it be empty for some, as webdataset's empty_check=False does."),
        )
    if any(_are_same_samples(*pair, are_distinct=True) for pair in itertools.combinations(with_samples[:64], 2)):
        return Hazard(
            "data",
            f"The {name} stream gives several readers the same samples, and splits_itself=True would count each copy.",
            "Let every stream split itself by process and by worker, or make this one a list.",
        )
    return None


def _read_in_workers(read: Any, workers: int) -> list[Reading]:
    """So that no reading moves this process's copy of the stream."""
    with generators_kept(), closing(load_in_order(read, workers)) as readings:
        return list(readings)


def _read_own_part(stream: Any, is_told: bool, first_seed: int | None, worker: int, workers: int) -> Iterator[Reading]:
    if is_told:
        tell_worker_info(worker, workers, stream)
    return _read(stream, 0 if first_seed is None else first_seed + worker)


def _read(stream: Any, seed: int) -> Iterator[Reading]:
    seed_generators(seed)
    for inner in redrawn_in(stream):
        inner.set_epoch(0)
    try:
        yield Reading(
            [list(map(fingerprint_of_batch, leaves_of(sample))) for sample in itertools.islice(stream, SAMPLES)]
        )
    except Exception as error:  # a bad sample is named when its turn comes
        yield Reading([], f" ({error!r:.200})")


def _are_same_samples(first: Reading, second: Reading, are_distinct: bool = False) -> bool:
    """One field that tells samples apart, like a key, is enough: the others may be augmented at random."""
    if len(first.samples) != len(second.samples):
        return False
    fields = [list(zip(*reading.samples, strict=False)) for reading in (first, second)]
    is_same = [all(map(are_alike, a, b)) for a, b in zip(*fields, strict=False)]
    is_telling = [2 * len(set(map(repr, field))) > max(len(field), 2) for field in fields[0]]
    is_proven = any(same and telling for same, telling in zip(is_same, is_telling, strict=False))
    return is_proven or (all(is_same) and not are_distinct)
