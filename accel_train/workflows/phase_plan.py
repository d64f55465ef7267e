"""The task, settings and length of each phase."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

from accel_train.base.errors import UserError, no_match
from accel_train.base.files import file_name
from accel_train.config.layers import LENGTHS, apply_layers, nest, overlay
from accel_train.config.schema import Config
from accel_train.config.traits import WHOLE_RUN, with_trait
from accel_train.task import Task


@dataclass(frozen=True)
class PlannedPhase:
    name: str
    task: Task
    config: Config
    from_best: bool


def plan_phases(task: Task, config: Config) -> list[PlannedPhase]:
    """Every phase's settings, so that a mistake in the last one shows before the first one runs."""
    base = dataclasses.replace(config, phases={}, last_phase=None, resume=None, fresh=False, **dict.fromkeys(LENGTHS))  # type: ignore[arg-type]
    planned: list[PlannedPhase] = []
    for name, given in config.phases.items():
        layer = nest(given)
        try:
            if name != file_name(name):
                raise UserError("its name becomes a folder's, so use letters, digits, - and _ only.")
            if refused := [key for key in with_trait(config, WHOLE_RUN) if key in layer]:
                raise UserError(f"{refused[0]} belongs to the whole run. Move it out of the phase.")
            from_best, own_task = bool(layer.pop("from_best", False)), overlay(task, layer.pop("task", {}), "task")
            if from_best and not (planned and planned[-1].config.eval.best):
                raise UserError("from_best needs a phase before it that has eval.best.")
            inherited = {"init_strict": True} if planned else {}  # the flag is about --init-from only
            planned.append(PlannedPhase(name, own_task, apply_layers(base, inherited, layer), from_best))
        except UserError as error:
            raise UserError(f"In the phase {name!r}: {error}") from None
    planned = _share_length(config, planned)
    if config.last_phase is not None and config.last_phase not in config.phases:
        raise no_match("--last-phase", config.last_phase, config.phases)
    return planned[: list(config.phases).index(config.last_phase) + 1] if config.last_phase else planned


def _share_length(config: Config, phases: list[PlannedPhase]) -> list[PlannedPhase]:
    def length(config: Config) -> tuple[str, float] | None:
        return next(((unit, getattr(config, unit)) for unit in LENGTHS if getattr(config, unit)), None)

    own = [length(phase.config) for phase in phases]
    if (whole := length(config)) is None:
        return phases
    if len({entry and entry[0] for entry in own}) > 1:
        raise UserError(f"--{whole[0]} is shared out in proportion, so give every phase a length in the same unit.")
    unit, total = whole
    shares = [entry[1] if entry else 1.0 for entry in own]
    lengths: list[Any] = [total * share / sum(shares) for share in shares]
    if unit == "steps":
        if total < len(phases):
            raise UserError(f"--steps {total} is too few for {len(phases)} phases: each takes at least one.")
        ends = [0]
        for number in range(len(phases)):
            nearest = math.floor(sum(lengths[: number + 1]) + 0.5)
            ends.append(min(max(nearest, ends[-1] + 1), int(total) - (len(phases) - 1 - number)))
        lengths = [end - start for start, end in itertools.pairwise(ends)]
    return [
        dataclasses.replace(phase, config=overlay(phase.config, {unit: value}))
        for phase, value in zip(phases, lengths, strict=True)
    ]
