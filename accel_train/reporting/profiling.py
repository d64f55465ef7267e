"""A torch.profiler trace of a few steps, with the loop's sections named."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from accel_train.context import Run
from accel_train.storage import layout, own_files

log = logging.getLogger(__name__)

WARMUP_STEPS, TRACED_STEPS = 2, 5
NOTHING = nullcontext()


class Profiler:
    def __init__(self, run: Run) -> None:
        self._run, self._first_step = run, run.state.step
        self._profile: Any = None
        self._is_wanted = run.config.profile
        steps_left = (run.total_steps or 2**62) - run.state.step
        self._warmup = WARMUP_STEPS if steps_left > WARMUP_STEPS else 0

    def section(self, name: str) -> AbstractContextManager[Any]:
        if self._is_wanted and self._run.state.step >= self._first_step + self._warmup:
            self._is_wanted, self._profile = False, torch.profiler.profile(record_shapes=True, profile_memory=True)
            self._profile.start()
        return NOTHING if self._profile is None else self._named(name)

    @contextmanager
    def _named(self, name: str) -> Iterator[None]:
        nvtx_range = torch.cuda.nvtx.range(name) if self._run.device.type == "cuda" else NOTHING
        with torch.profiler.record_function(name), nvtx_range:
            yield

    def after_step(self) -> None:
        run = self._run
        if self._profile and (run.state.step >= self._first_step + self._warmup + TRACED_STEPS or run.is_trained):
            self.close()

    def close(self) -> None:
        if self._profile:
            profile, self._profile = self._profile, None
            name = "-".join(filter(None, ("trace", self._run.phase, f"{self._run.peers.rank}.json")))
            path = self._run.top / layout.LOGS / name
            with self._run.clock.paused(), own_files.replacing(path, self._run.top) as partial:
                profile.stop()
                profile.export_chrome_trace(str(partial))
            log.info(f"Wrote the trace {path}. Open it at ui.perfetto.dev.")
