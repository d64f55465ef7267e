"""Catch a misspelt name of a loss term."""

import logging

from accel_train.base.errors import UserError, no_match
from accel_train.config.layers import overlay
from accel_train.config.schema import Config
from accel_train.context import Run

log = logging.getLogger(__name__)

STEPS_TO_SEE_TERMS = 20


class TermNames:
    """A weight for a term that never comes is an error. Terms may alternate, so the verdict waits some steps."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.seen: set[str] = set()
        self.counted: set[str] = set()
        self._are_checked, self._verdict_step = False, run.state.step + STEPS_TO_SEE_TERMS
        defaults = overlay(Config(), run.task.default_settings())
        self._from_task = {*defaults.loss_weights, *defaults.loss_schedules}
        for phase in defaults.phases.values():
            self._from_task |= {*phase.get("loss_weights", ()), *phase.get("loss_schedules", ())}

    def are_in_doubt(self) -> bool:
        """Collective. No checkpoint is written meanwhile, so that the mended command starts cleanly."""
        return not self._are_checked and bool(self._unknown())

    def pool(self) -> list[str]:
        """Collective. The terms that any process has seen in any launch, which checkpoints keep."""
        state = self._run.state
        state.seen_terms = sorted(set(state.seen_terms).union(*self._run.peers.gather(self.seen)))
        return state.seen_terms

    def _unknown(self) -> list[UserError]:
        config = self._run.config
        known = self._from_task.union(self.pool())
        named = {"--loss-weights": list(config.loss_weights), "--loss-schedules": list(config.loss_schedules)}
        unknown = [(flag, term) for flag, terms in named.items() for term in terms if term not in known]
        return [no_match(f"{flag}: the term", term, sorted(known)) for flag, term in unknown]

    def check(self) -> None:
        """Collective, after each step."""
        run = self._run
        if self._are_checked or (run.state.step < self._verdict_step and not run.is_trained):
            return
        self._are_checked = True
        for error in self._unknown():
            if not run.config.dry_run:
                raise error
            log.warning(f"{error} That is fine only if the term comes in a later step.")
        for term in sorted(self.counted.difference(run.state.seen_terms)):
            log.warning(f"{no_match('counts: the term', term, run.state.seen_terms)} So far it weighs nothing.")
