"""Whole runs from Python, as notebooks and sweeps want them."""

import dataclasses
import json
from collections.abc import Generator
from contextlib import closing
from typing import Any

from accel_train.base.errors import UserError
from accel_train.config.layers import configure
from accel_train.config.mailbox import Mailbox, Validation
from accel_train.config.schema import Config
from accel_train.storage import layout
from accel_train.task import Task
from accel_train.workflows.dispatch import run
from accel_train.workflows.phases import Loop


def fit(task: Task, loop: Loop | None = None, **settings: Any) -> dict[str, Any]:
    """Train or resume `task` to its end, and return the dict of results.json, also if the run was finished already.

    `settings` have the keys of a config file, as for `configure`. A dry run keeps nothing, and returns an empty dict.
    """
    mailbox = Mailbox()
    for _ in run(task, dataclasses.replace(configure(task, loop, **settings), _mailbox=mailbox), loop):
        mailbox.validations.clear()
    if mailbox.stopped:
        raise UserError(f"The loop stopped {mailbox.folder} before its end, so it has no results. Call fit again.")
    if settings.get("dry_run") or mailbox.folder is None:
        return {}
    return json.loads((mailbox.folder / layout.RESULTS).read_bytes())


def validations(
    task: Task, config: Config | None = None, loop: Loop | None = None
) -> Generator[Validation, None, None]:
    """Train like `run`, and yield each validation once, the last one too.

    To prune, leave the loop: the run then saves and stops. A validation is yielded once the step after it is taken,
    or the run has ended. A run that was finished already has none.
    """
    config = config or configure(task, loop)
    mailbox = config._mailbox or Mailbox()
    mailbox.validations.clear()
    with closing(run(task, dataclasses.replace(config, _mailbox=mailbox), loop)) as steps:
        for _ in steps:
            while mailbox.validations:
                yield mailbox.validations.pop(0)
    while mailbox.validations:
        yield mailbox.validations.pop(0)
