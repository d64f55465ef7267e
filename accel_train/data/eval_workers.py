"""The workers that load the evaluation sets. They are started once, and hold the sets as they were then."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

from accel_train.base.errors import shortlist
from accel_train.base.fingerprints import fingerprints
from accel_train.base.torch_private import tell_worker_info
from accel_train.data.contents import ON_THIS_PLATFORM, are_alike, fingerprint_of_batch
from accel_train.data.eval_loader import EvalBatch, EvalBatches
from accel_train.data.workers import KeptWorkers
from accel_train.task import Task, defines

log = logging.getLogger(__name__)


class EvalWorkers:
    """Loads an evaluation's batches: in the workers or, once their copy of a set is out of date, in this process."""

    def __init__(self, task: Task, sets: Mapping[str, Any], count: int, cleanup: ExitStack) -> None:
        self._task, self._sets, self._count, self._cleanup = task, sets, count, cleanup
        self._workers: KeptWorkers | None = None
        self._state: dict[str, Any] = {}

    def start(self) -> None:
        """Before the first step, when no thread is at work."""
        if self._workers is None and self._count and self._sets:
            self._workers, self._state = KeptWorkers(self._answer, self._count, self._cleanup), self._fingerprints()

    def load(
        self, batches: EvalBatches, rank: int, processes: int, should_stop: Callable[[], object]
    ) -> Generator[EvalBatch, None, None]:
        self.start()
        self._end_if_outdated()
        if self._workers and self._workers.are_ready:
            own = (field.name for field in dataclasses.fields(batches) if field.name not in ("task", "dataset"))
            request = {name: getattr(batches, name) for name in own}, rank, processes
            with closing(self._workers.load(request, should_stop)) as loaded:
                first = next(loaded, None)
                if first is None or batches.splits_itself or self._is_as_here(first, batches, rank, processes):
                    yield from itertools.chain([first] if first else [], loaded)
                    return
            log.info(f"The {batches.name} set has changed since the workers began, so evaluation loads without them.")
        yield from batches.of_process(rank, processes)

    def _is_as_here(self, first: EvalBatch, batches: EvalBatches, rank: int, processes: int) -> bool:
        """This sees a change wherever it lies: in a transform, a closure or a global."""
        with closing(batches.of_process(rank, processes)) as loaded:
            own = next(loaded, first)
        self._state = self._fingerprints()
        return are_alike(fingerprint_of_batch(first.batch), fingerprint_of_batch(own.batch), ON_THIS_PLATFORM)

    def load_here(self, batches: EvalBatches) -> Generator[EvalBatch, None, None]:
        """All batches. What loading itself does to a set, like opening a file, does not outdate the workers."""
        self._end_if_outdated()
        try:
            yield from batches.of_process(0, 1)
        finally:
            self._state = self._fingerprints() if self._workers else {}

    def _answer(self, request: tuple[dict[str, Any], int, int], worker: int, workers: int) -> Iterator[EvalBatch]:
        fields, rank, processes = request
        batches = EvalBatches(task=self._task, dataset=self._sets[fields["name"]], **fields)
        if batches.splits_itself:
            tell_worker_info(worker, workers, batches.dataset)
        return batches.produce(rank, processes, None, worker, workers)

    def _end_if_outdated(self) -> None:
        if self._workers is None or not self._workers.are_ready:
            return
        if changed := [path for path, value in self._fingerprints().items() if self._state.get(path) != value]:
            log.info(f"Training has changed {shortlist(changed, 3)}, so evaluation loads without workers from here on.")
            self._workers.close()

    def _fingerprints(self) -> dict[str, Any]:
        return fingerprints(**self._sets, **({"task": self._task} if defines(self._task, "collate_samples") else {}))
