"""--dry-run: one step, an evaluation, the pictures, a save and a reload, in a folder that is then removed."""

import copy
import logging
import socket
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from accel_train.config.conversion import flatten
from accel_train.config.layers import LENGTHS, nest, overlay
from accel_train.config.schema import Config
from accel_train.config.trial_settings import LEAVES_NO_TRACE, as_trial
from accel_train.lifecycle.launching import launch
from accel_train.model.exporting import load_model
from accel_train.storage.run_folder import is_finished
from accel_train.task import Task
from accel_train.training.step_result import Step
from accel_train.workflows.phase_plan import plan_phases
from accel_train.workflows.phases import Loop

log = logging.getLogger(__name__)


def _shortened(config: Config) -> dict[str, Any]:
    return {
        "steps": 1,
        "eval": {"samples": min(config.eval.batch_size or config.batch_size, config.eval.samples or 2**62)},
        "media": {"samples": min(config.media.samples, 1)},
        "log": {"gradients_every": config.log.gradients_every and 1},
    }


def dry_run(task: Task, config: Config, run: Loop) -> Generator[Step, None, None]:
    planned = plan_phases(task, config) if config.phases else []
    with launch(task, config) as launched:
        peers = launched.peers
        # Several machines share no temporary folder, but they do share the one above --out.
        is_one_machine = len(set(peers.gather(socket.gethostname()))) == 1
        parent = None if is_one_machine else next(path for path in launched.folder.resolve().parents if path.exists())
        temporary = partial(tempfile.TemporaryDirectory, "", "accel-train-dry-run-", parent, ignore_cleanup_errors=True)
        with ExitStack() as stack:
            folder = Path(peers.on_main(lambda: stack.enter_context(temporary())))
            phases = {}
            for phase in planned:
                own = {key: value for key, value in nest(config.phases[phase.name]).items() if key not in LENGTHS}
                phases[phase.name] = own | flatten(_shortened(phase.config)) | LEAVES_NO_TRACE
            short = overlay(as_trial(config, folder, _shortened(config)), {"phases": phases})
            # Each launch stops after its step, so the next one must load the checkpoint to finish.
            for _ in range(len(planned) + 2):
                if not peers.on_main(lambda: is_finished(folder)):
                    steps = run(own_task := copy.copy(task), short)  # as unused as in a new process
                    with launched.turns.callers(), closing(steps):
                        for step in steps:
                            step.request_stop()
                            yield step
            if not planned:  # each later phase has loaded the export of the one before it
                load_model(folder, own_task)
            peers.wait()
        log.info("Dry run passed: a step, evaluation, pictures, saving and reloading all work. Nothing was kept.")
