"""Watch the loss terms: for a misspelt name, for a lack of any gradient, and for a player that trains its opponent."""

import difflib
from collections.abc import Collection

from accel_train.base.errors import no_match, shortlist
from accel_train.base.hazards import FIRST_RULES, Hazard, refuse
from accel_train.config.layers import nest, tasks_defaults
from accel_train.config.task_code import TaskCode
from accel_train.context import Run
from accel_train.optim.combined import CombinedOptimizer
from accel_train.optim.saved_state import parameters_of
from accel_train.task import defines
from accel_train.training.step_result import Outcome

STEPS_TO_SEE_TERMS = 20


class TermNames:
    """A weight for a term that never comes must not pass unnoticed. Terms may alternate or start late, so it waits."""

    def __init__(self, run: Run, optimizer: CombinedOptimizer) -> None:
        self._run, self._optimizer = run, optimizer
        self._seen: set[str] = set()
        self._counted: set[str] = set()
        self._are_checked, self._verdict_step = False, run.state.step + STEPS_TO_SEE_TERMS
        self._has_had_gradient, self._has_had_weight = run.state.step > 0, False
        self._trained_by: dict[frozenset[str], frozenset[int]] = {}
        self._latest: frozenset[str] = frozenset()

    def add(self, outcome: Outcome) -> None:
        """Collective at the step of the verdict."""
        self._seen.update(outcome.sums)
        self._counted.update(outcome.counted)
        if self._are_checked and len(self._optimizer.members) == 1:
            return
        terms = frozenset(term for term in outcome.sums if outcome.weights.get(term, 1.0))
        self._has_had_gradient |= bool(outcome.with_gradient)
        self._has_had_weight |= any(outcome.sums[term][1] for term in terms)
        if terms and terms != self._latest and len(self._optimizer.members) > 1:
            self._compare_players(terms, outcome.with_gradient)
        if not self._are_checked and (self._run.state.step >= self._verdict_step or self._run.is_trained):
            self._check()

    def _compare_players(self, terms: frozenset[str], with_gradient: set[int]) -> None:
        """In plain PyTorch, a GAN steps one optimizer at a time. Here each steps whenever it has a gradient."""
        other, self._latest = self._latest, terms
        has_come_back = terms in self._trained_by  # else one stage of training may just follow another
        members = enumerate(self._optimizer.members)
        self._trained_by[terms] = frozenset(
            n for n, m in members if with_gradient.intersection(map(id, parameters_of(m)))
        )
        if not has_come_back:
            return
        narrow, wide = sorted((terms, other), key=lambda names: len(self._trained_by[names]))
        is_opposed = narrow.isdisjoint(wide) and frozenset() < self._trained_by[narrow] < self._trained_by[wide]
        if is_opposed:
            hazard = Hazard(
                "players",
                f"The terms take turns, and the gradient of {shortlist(sorted(wide))} also reaches the "
                f"optimizer of {shortlist(sorted(narrow))}. Every optimizer with a gradient steps.",
                "If they are opponents, freeze the other one in before_step, with requires_grad_(False). "
                "If they are not, return every term in each step, as 0 while it rests.",
            )
            refuse(self._run.rules, hazard)

    def are_in_doubt(self) -> bool:
        """Collective. No checkpoint is written meanwhile, so that the corrected command starts cleanly."""
        if self._are_checked:
            return False
        unknown = _unknown_weights(self._run, self.pool())
        return any(not is_in_losses(self._run, term) for term in unknown)

    def pool(self, more: Collection[str] = ()) -> list[str]:
        """Collective. The terms that any process has seen in any launch, which checkpoints keep."""
        state = self._run.state
        state.seen_terms = sorted({*state.seen_terms, *more}.union(*self._run.peers.gather(self._seen)))
        return state.seen_terms

    def _check(self) -> None:
        run, self._are_checked = self._run, True
        seen = self.pool()
        everyone = run.peers.gather((self._counted, self._has_had_gradient, self._has_had_weight))
        counted, gradients, weights = zip(*everyone, strict=True)
        unweighted = [term for term in seen if term not in _weighted_terms(run)]
        for term, flag in _unknown_weights(run, seen).items():
            if resembled(term, unweighted if flag == "default_settings" else seen) and not is_in_losses(run, term):
                fix = f"If the term starts later, say when: --loss-schedules {term} constant,delay=1000."
                refuse(run.rules, Hazard("loss terms", str(no_match(f"{flag}: the term", term, seen)), fix))
        refuse_misspelt_counts(run, seen, set().union(*counted))
        changes_model = defines(run.task, "before_step") or defines(run.task, "after_step")
        if any(weights) and not any(gradients) and (run.is_trained or not changes_model):
            hazard = Hazard(
                "gradients",
                f"No loss term ({shortlist(seen)}) has had a gradient in {run.state.step} steps.",
                "Is there an .item() or a .detach()? If the terms are only logged for now, give them the weight 0, or "
                "a delay in --loss-schedules.",
            )
            refuse(FIRST_RULES if defines(run.task, "after_step") else run.rules, hazard)


def resembled(name: str, terms: Collection[str]) -> list[str]:
    """The terms that the name may be a slip or a short form of."""
    close = difflib.get_close_matches(name.lower(), [term.lower() for term in terms], cutoff=0.6)
    return [t for t in terms if t.lower() in close or name.lower() in t.lower() or t.lower() in name.lower()]


def is_in_losses(run: Run, term: str) -> bool:
    """Whether the task's losses name it, so that it may yet come."""
    return term in TaskCode(run.task, ("losses", "batch_losses"), with_recipes=True).strings


def refuse_misspelt_counts(run: Run, terms: Collection[str], counted: Collection[str]) -> None:
    uncounted = [term for term in terms if term not in counted]
    for name in sorted(set(counted).difference(terms)):
        is_meant = resembled(name, uncounted) or len(uncounted) == len(terms)
        if uncounted and is_meant and not is_in_losses(run, name):
            hazard = Hazard(
                "counts",
                f"{no_match('counts: the term', name, terms)} So {shortlist(uncounted)} would count by samples.",
                "Correct the name. If that term starts later, give every other term its count too.",
            )
            refuse(run.rules, hazard)


def refuse_unused_weights(run: Run) -> None:
    """After the last step and its checkpoint, and before any result is written."""
    if run.is_trial or (run.config._call.phase and not run.config._call.phase.is_last):
        return
    has_unweighted = not _weighted_terms(run).issuperset(run.state.seen_terms)
    for term, flag in _unknown_weights(run, run.state.seen_terms).items():
        # A task may weigh a term that it only has with other fields or data.
        if flag != "default_settings" or (has_unweighted and not is_in_losses(run, term)):
            hazard = Hazard(
                "loss terms",
                f"{no_match(f'{flag}: the term', term, run.state.seen_terms)} It never came, so that has done nothing.",
                "Correct the name and add --fresh; or leave it out and add --accept-changes, to finish this run.",
            )
            refuse(run.rules, hazard)


def _weighted_terms(run: Run) -> set[str]:
    return {*run.config.loss_weights, *run.config.loss_schedules}


def _unknown_weights(run: Run, seen: Collection[str]) -> dict[str, str]:
    """The terms that have a weight and should have come by now, each with where that was given."""
    config, unknown = run.config, {}
    for term in sorted(_weighted_terms(run).difference(seen)):
        schedule = config.loss_schedules.get(term)
        if not (schedule and schedule.delay):
            flag = "--loss-weights" if term in config.loss_weights else "--loss-schedules"
            unknown[term] = "default_settings" if _is_tasks_own(run, term) else flag
    return unknown


def _is_tasks_own(run: Run, term: str) -> bool:
    defaults, config = tasks_defaults(run.task, run.config), run.config
    phase = nest(defaults.phases.get(run.phase or "", {}))
    if term in {*phase.get("loss_weights", ()), *phase.get("loss_schedules", ())}:
        return True
    kinds = ("loss_weights", "loss_schedules")
    return all(getattr(config, kind).get(term) == getattr(defaults, kind).get(term) for kind in kinds)
