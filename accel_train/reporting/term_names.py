"""Watch the names of the loss terms: for a misspelt one, and for a player that trains its opponent."""

import difflib
import logging
from collections.abc import Collection

from accel_train.base.errors import UserError, no_match, shortlist
from accel_train.base.hazards import warn_of
from accel_train.config.layers import tasks_defaults
from accel_train.context import Run
from accel_train.optim.combined import CombinedOptimizer
from accel_train.optim.saved_state import parameters_of
from accel_train.training.step_result import Outcome

log = logging.getLogger(__name__)

STEPS_TO_SEE_TERMS = 20


class TermNames:
    """A weight for a term that never comes must not pass unnoticed. Terms may alternate or start late, so it waits."""

    def __init__(self, run: Run, optimizer: CombinedOptimizer) -> None:
        self._run, self._optimizer = run, optimizer
        self._seen: set[str] = set()
        self._counted: set[str] = set()
        self._are_checked, self._verdict_step = False, run.state.step + STEPS_TO_SEE_TERMS
        self._trained_by: dict[frozenset[str], frozenset[int]] = {}
        defaults = tasks_defaults(run.task, run.config)
        self._from_task = {*defaults.loss_weights, *defaults.loss_schedules}
        for phase in defaults.phases.values():
            self._from_task |= {*phase.get("loss_weights", ()), *phase.get("loss_schedules", ())}

    def add(self, outcome: Outcome) -> None:
        """Collective at the step of the verdict."""
        self._seen.update(outcome.sums)
        self._counted.update(outcome.counted)
        terms = frozenset(term for term in outcome.sums if outcome.weights.get(term, 1.0))
        if terms and terms not in self._trained_by and len(self._optimizer.members) > 1:
            self._compare_players(terms, outcome.with_gradient)
        if not self._are_checked and self._run.state.step >= self._verdict_step:
            self._check()

    def _compare_players(self, terms: frozenset[str], with_gradient: Collection[object]) -> None:
        """In plain PyTorch, a GAN steps one optimizer at a time. Here each steps whenever it has a gradient."""
        members = enumerate(self._optimizer.members)
        self._trained_by[terms] = frozenset(n for n, m in members if any(p in with_gradient for p in parameters_of(m)))
        for other in self._trained_by:
            narrow, wide = sorted((terms, other), key=lambda names: len(self._trained_by[names]))
            is_opposed = narrow.isdisjoint(wide) and frozenset() < self._trained_by[narrow] < self._trained_by[wide]
            if is_opposed and self._run.trace.is_first("players"):
                warn_of(
                    "players",
                    f"The terms take turns, and the gradient of {shortlist(sorted(wide))} also reaches the "
                    f"optimizer of {shortlist(sorted(narrow))}. Every optimizer with a gradient steps.",
                    "If they are opponents, freeze the resting one in before_step, with requires_grad_(False).",
                )

    def are_in_doubt(self) -> bool:
        """Collective. No checkpoint is written meanwhile, so that the mended command starts cleanly."""
        return not self._are_checked and bool(self._unknown())

    def pool(self) -> list[str]:
        """Collective. The terms that any process has seen in any launch, which checkpoints keep."""
        state = self._run.state
        state.seen_terms = sorted(set(state.seen_terms).union(*self._run.peers.gather(self._seen)))
        return state.seen_terms

    def _unknown(self) -> dict[str, UserError]:
        config, known = self._run.config, self._from_task.union(self.pool())
        named = dict.fromkeys(config.loss_schedules, "--loss-schedules") | dict.fromkeys(
            config.loss_weights, "--loss-weights"
        )
        return {
            term: no_match(f"{flag}: the term", term, sorted(known))
            for term, flag in named.items()
            if term not in known
        }

    def _check(self) -> None:
        run, self._are_checked = self._run, True
        for term, error in self._unknown().items():
            schedule = run.config.loss_schedules.get(term)
            if schedule and schedule.delay:
                continue
            is_misspelt = run.is_trained or difflib.get_close_matches(term, run.state.seen_terms, cutoff=0.6)
            if is_misspelt and not run.config._is_trial:
                run.trace.is_between_steps = False  # without a checkpoint, the mended command starts cleanly
                raise UserError(
                    f"{error} If the term starts later, say when: --loss-schedules {term} constant,delay=1000."
                )
            log.warning(f"{error} That is fine only if the term starts later.")
        for term in sorted(self._counted.difference(run.state.seen_terms)):
            log.warning(f"{no_match('counts: the term', term, run.state.seen_terms)} So far it weighs nothing.")

    def conclude(self) -> None:
        """Collective, after the last step."""
        if not self._are_checked:
            self._check()
        if not self._run.config._is_trial and self._run.trace.is_first("terms that never came"):
            for error in self._unknown().values():
                log.warning(f"{error} The term never came, so that setting has done nothing.")
