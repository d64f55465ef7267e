"""How the processes of a run talk on the host."""

import gc
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.state import AcceleratorState

from accel_train.base.accelerate_private import shared_state
from accel_train.base.errors import UserError
from accel_train.base.torch_private import default_store
from accel_train.config.schema import Config

Result = TypeVar("Result")
PEER_GONE = re.compile(
    "Connection (closed|reset) by (remote )?peer|Broken pipe|"
    "remote process exited|ncclRemoteError|Connection was likely closed"
)
TIMED_OUT = re.compile("[Tt]imed out|[Tt]imeout")
PATIENT_MINUTES = 60 * 24 * 30.0
"""For work whose length nobody knows. A process that has died is still noticed at once, by its closed connection."""


@cache
def _host_group(timeout_minutes: float) -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(minutes=timeout_minutes))


@cache
def _group_of_one() -> Any:
    """It takes tensors of the host too, as `summarize` gets them, which NCCL alone would not."""
    return dist.new_subgroups(group_size=1, backend="cpu:gloo,cuda:nccl" if uses_nccl() else None)[0]


def uses_nccl() -> bool:
    return PartialState().backend == "nccl"


def is_lost_peer(error: BaseException) -> bool:
    """Whether this is how gloo, NCCL or the store says that another process has gone."""
    return _is_of_distributed(error) and bool(PEER_GONE.search(str(error)))


def is_timeout(error: BaseException) -> bool:
    """Whether this is how a collective says that another process has not come in time."""
    return _is_of_distributed(error) and bool(TIMED_OUT.search(str(error)))


def _is_of_distributed(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and bool(re.search("gloo|NCCL", str(error)))
    )


def leave_process_groups() -> None:
    """Gloo's threads must let go of their last tensors while Python still runs, or the process aborts as it exits."""
    if dist.is_initialized():
        time.sleep(0.2)  # which also lets a slower peer read the last message before its connection closes
        _host_group.cache_clear()
        _group_of_one.cache_clear()
        dist.destroy_process_group()
        gc.collect()


class PeerFailed(UserError):
    """Raised on the other processes when one has raised."""


class Peers:
    """Collectives on the host, which never wait for a device. Every process must make the same calls in order."""

    def __init__(self, config: Config) -> None:
        state = PartialState()
        self.rank, self.count = state.process_index, state.num_processes
        self.is_main = self.rank == 0
        self._is_local_main = state.is_local_main_process
        self._group: Any = _host_group(config.distributed.timeout_minutes) if self.count > 1 else None
        self._patient: Any = _host_group(PATIENT_MINUTES) if self.count > 1 else None
        self._everyone = dist.group.WORLD if self.count > 1 else None
        self._own_group = _group_of_one() if self.count > 1 else None

    def alone(self) -> AbstractContextManager[None]:
        """Within it, torch.distributed's default group is this process alone.

        A task's losses and metric libraries call collectives of their own. Where processes do different work, as in
        evaluation, those would wait for ever or count samples twice; here they give what they give on one process.
        """
        return self._default_group(self._own_group, 1)

    def together(self) -> AbstractContextManager[None]:
        """Within it, the default group is all processes again, also inside `alone`."""
        return self._default_group(self._everyone, self.count)

    @contextmanager
    def _default_group(self, group: Any, size: int) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        standing, dist.group.WORLD = dist.group.WORLD, group
        states = [shared_state(PartialState), shared_state(AcceleratorState)]  # Accelerate's helpers divide by it
        counts = [state["num_processes"] for state in states]
        for state in states:
            state["num_processes"] = size
        try:
            yield
        finally:
            dist.group.WORLD = standing
            for state, count in zip(states, counts, strict=True):
                state["num_processes"] = count

    def gather_number(self, number: int) -> list[int]:
        """As `gather`, in a fraction of its time, and without a time limit."""
        numbers = torch.zeros(self.count, dtype=torch.int64, device="cpu")
        numbers[self.rank] = number
        self._patient.allreduce([numbers]).wait()
        return numbers.tolist()

    def gather(self, value: Result) -> list[Result]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self._group)
        return values

    def largest(self, values: list[float]) -> list[float]:
        if self.count == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def wait(self) -> None:
        """Wait for all processes, however long they take. Every other collective has a time limit."""
        if self.count > 1:
            self.gather_number(0)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Collective at its end, without a time limit. If any process raises within it, all do."""
        try:
            yield
        except Exception as error:
            if self.count > 1 and not _is_of_distributed(error):
                self.gather_number(1)
            raise
        if self.count > 1 and 1 in (failures := self.gather_number(0)):
            raise PeerFailed(f"Process {failures.index(1)} has failed. Its file in logs/ has the cause.")

    def do_all_arrive(self, place: str, seconds: float) -> bool:
        """Whether every process calls this in time. Safe after an error, when the others may be in any collective."""
        if self.count == 1:
            return True
        with self.together():
            store = default_store()
        deadline, arrived = time.monotonic() + seconds, store.add(place, 1)
        while arrived < self.count and time.monotonic() < deadline:
            time.sleep(0.05)
            arrived = store.add(place, 0)
        # The first to answer answers for all, so that one that comes at the last moment does not go on alone.
        return store.compare_set(f"{place}/verdict", "", str(arrived == self.count)) == b"True"

    def on_main(self, function: Callable[[], Result]) -> Result:
        """Call it on the main process, and give every process its result or its `UserError`."""
        if self.count == 1:
            return function()
        outcome: Any = None
        try:
            with self.alone():
                outcome = function() if self.is_main else None
        except UserError as error:
            outcome = error
        self.wait()
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def local_main_first(self, function: Callable[[], Result]) -> Result:
        if not self._is_local_main:
            self.wait()
        result = function()
        if self._is_local_main:
            self.wait()
        self.wait()
        return result
