"""`run`, `fit` and `validations`: call a loop as the config asks, once, once per phase, as a dry run, or not at all."""

import dataclasses
import json
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from accel_train.base.errors import UserError, no_match
from accel_train.config.feedback import Feedback, Validation
from accel_train.config.layers import apply_layers, as_lists, config_class, nest
from accel_train.config.schema import Config, called
from accel_train.config.stored_settings import inherited_by, refuse_hidden_settings
from accel_train.config.task_lookup import is_same_task, refuse_training_on_import, task_name
from accel_train.storage import layout
from accel_train.storage.forks import parent_settings
from accel_train.task import Task, method_of
from accel_train.training.step_result import Step
from accel_train.viewing.watching import watched
from accel_train.workflows.dry_run import dry_run
from accel_train.workflows.eval_only import evaluate_only
from accel_train.workflows.phases import Loop, run_phases


def configure(task: Task, loop: Callable[..., Any] | None = None, **settings: Any) -> Config:
    """Return the config of a run of `task`: its defaults, under `settings` with the keys of a config file.

    With `resume`, the settings of that checkpoint's run lie between the two. Give your copy of the loop as `loop` if it
    has flags of its own.
    """
    base, given, inherited = config_class(loop)(), as_lists(settings), {}
    if given.get("resume"):
        out = Path(given.get("out") or Path("runs") / task_name(type(task))).expanduser()
        parent = parent_settings(Path(given["resume"]).expanduser(), out)
        if parent and is_same_task(parent.settings.get("recipe"), type(task)):
            inherited = inherited_by(task, nest(parent.settings), base)
    config = apply_layers(base, method_of(task, "default_settings")(), inherited, given)
    if inherited:
        refuse_hidden_settings(config)
    return config


def run(task: Task, config: Config | None = None, loop: Loop | None = None) -> Generator[Step, None, None]:
    """Train `task`, yielding after each optimizer step. `loop` is your copy of `accel_train.loop.train`."""
    from accel_train.loop import train  # here, since the loop imports the package's public names

    refuse_training_on_import()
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


def fit(task: Task, loop: Loop | None = None, **settings: Any) -> dict[str, Any]:
    """Train or resume `task` to its end, and return the dict of results.json, also if the run was finished already.

    `settings` have the keys of a config file, as for `configure`. A dry run keeps nothing, and returns an empty dict.
    """
    feedback = Feedback()
    for _ in run(task, called(configure(task, loop, **settings), feedback=feedback), loop):
        feedback.validations.clear()
    if feedback.stopped:
        raise UserError(f"The loop stopped {feedback.folder} before its end, so it has no results. Call fit again.")
    if settings.get("dry_run") or feedback.folder is None:
        return {}
    return json.loads((feedback.folder / layout.RESULTS).read_bytes())


def validations(
    task: Task, config: Config | None = None, loop: Loop | None = None
) -> Generator[Validation, None, None]:
    """Train like `run`, and yield each validation once, the last one too.

    To prune, leave the loop: the run then saves and stops. A validation is yielded once the step after it is taken,
    or the run has ended. A run that was finished already has none.
    """
    config = config or configure(task, loop)
    feedback = config._call.feedback or Feedback()
    feedback.validations.clear()
    with closing(run(task, called(config, feedback=feedback), loop)) as steps:
        for _ in steps:
            while feedback.validations:
                yield feedback.validations.pop(0)
    while feedback.validations:
        yield feedback.validations.pop(0)
