"""Call a loop as the config asks: once, once per phase, as a dry run, or not at all."""

import dataclasses
from collections.abc import Generator
from functools import partial

from accel_train.base.errors import no_match
from accel_train.config.layers import config_class, configure
from accel_train.config.schema import Config
from accel_train.task import Task
from accel_train.training.step_result import Step
from accel_train.viewing.watching import watched
from accel_train.workflows.dry_run import dry_run
from accel_train.workflows.eval_only import evaluate_only
from accel_train.workflows.phases import Loop, run_phases


def run(task: Task, config: Config | None = None, loop: Loop | None = None) -> Generator[Step, None, None]:
    """Train `task`, yielding after each optimizer step. `loop` is your copy of `accel_train.loop.train`."""
    from accel_train.loop import train  # here, since the loop imports the package's public names

    loop = loop or train
    config = config or configure(task, loop)
    if not isinstance(config, config_class(loop)):  # the loop's own flags keep their defaults
        values = {field.name: getattr(config, field.name) for field in dataclasses.fields(Config)}
        config = config_class(loop)(**values)
    if config.view:
        yield from watched(task, config, partial(run, task, loop=loop))
    elif config.eval_only:
        evaluate_only(task, config)
    elif config.dry_run:
        yield from dry_run(task, config, partial(_train, loop=loop))
    else:
        yield from _train(task, config, loop)


def _train(task: Task, config: Config, loop: Loop) -> Generator[Step, None, None]:
    if config.last_phase and not config.phases:
        raise no_match("--last-phase", config.last_phase, [])
    return run_phases(task, config, loop) if config.phases else loop(task, config)
