"""Show each step to every diagnostic. A new warning about training gets a module here, and a line in this class."""

from torch import nn

from accel_train.base.hazards import refuse
from accel_train.context import Run
from accel_train.diagnostics.determinism import explaining_determinism
from accel_train.diagnostics.low_precision import LowPrecisionWeights
from accel_train.diagnostics.spikes import Spikes
from accel_train.diagnostics.stragglers import Stragglers
from accel_train.diagnostics.term_names import TermNames
from accel_train.diagnostics.totals import find_total
from accel_train.optim.combined import CombinedOptimizer
from accel_train.training.step_result import Outcome


class Diagnostics:
    """The `Reporter` calls it. Every method is collective."""

    def __init__(self, run: Run, model: nn.Module, optimizer: CombinedOptimizer) -> None:
        self._run, self.terms = run, TermNames(run, optimizer)
        self._spikes, self._stragglers = Spikes(run), Stragglers()
        self._low_precision = LowPrecisionWeights(run, optimizer)
        run.cleanup.enter_context(explaining_determinism(run, model))

    def after_step(self, outcome: Outcome) -> None:
        while outcome.new_terms:  # popped, to free their graphs
            if hazard := find_total(outcome.new_terms.pop(), stated=outcome.weights):
                refuse(self._run.rules, hazard)
        self._spikes.add(outcome)
        self.terms.add(outcome)
        self._low_precision.add(outcome)

    def after_record(self, seconds: float, seconds_for_data: float) -> None:
        """For what needs all processes' figures. The seconds are those of the steps since the last record."""
        own = self._spikes.take(), self._run.clock.take_forward_seconds(), seconds_for_data
        spikes, forward_seconds, data_seconds = zip(*self._run.peers.gather(own), strict=True)
        self._spikes.announce(spikes)
        self._stragglers.compare(forward_seconds, data_seconds, seconds)
