"""Name a process that the others keep waiting for."""

import logging
import statistics
from collections.abc import Sequence

log = logging.getLogger(__name__)
RECORDS_IN_A_ROW, LEAST_SECONDS = 5, 2.0
LEAST_RATIO, LEAST_SHARE = 1.5, 0.15


class Stragglers:
    """Steps take equally long on all processes, so it compares what each does alone: loading and the forward pass."""

    def __init__(self) -> None:
        self._slowest: int | None = None
        self._row: list[tuple[float, float, float]] = []
        self._named: set[int] = set()

    def compare(self, forward_seconds: Sequence[float], data_seconds: Sequence[float], seconds: float) -> None:
        """For the steps of one record, which took `seconds`."""
        own = [forward + data for forward, data in zip(forward_seconds, data_seconds, strict=True)]
        if len(own) == 1:
            return
        slowest = own.index(max(own))
        others = statistics.median(own[:slowest] + own[slowest + 1 :])
        if slowest != self._slowest:
            self._slowest, self._row = slowest, []
        if own[slowest] < LEAST_RATIO * others or own[slowest] - others < LEAST_SHARE * seconds:
            self._row = []
            return
        if slowest in self._named:
            return
        self._row.append((own[slowest] - others, data_seconds[slowest] - min(data_seconds), seconds))
        lost, loading, total = map(sum, zip(*self._row, strict=True))
        if len(self._row) >= RECORDS_IN_A_ROW and total >= LEAST_SECONDS:
            self._named.add(slowest)
            where = "loading" if loading > lost / 2 else "computing"
            log.warning(
                f"Process {slowest} is persistently slow, mostly in {where}: "
                f"the others wait for it {min(1, lost / total):.0%} of the time. See what else runs on its machine."
            )
