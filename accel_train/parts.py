"""The parts that `loop.py` is made of. A copy of the loop imports them from here, and these names stay."""

from accel_train.base.batches import to_device
from accel_train.evaluation.evaluator import Evaluator
from accel_train.lifecycle.cadence import Ballot
from accel_train.lifecycle.checkpointing import Checkpoints
from accel_train.lifecycle.finishing import finish
from accel_train.lifecycle.opening import open_run
from accel_train.model.building import build_model
from accel_train.model.ema import Ema
from accel_train.model.growth import ModelChanges
from accel_train.model.objective import weigh_terms, wrap_objective
from accel_train.optim.combined import Optimizers
from accel_train.reporting.reporter import Reporter
from accel_train.training.gradient_analysis import GradientAnalysis
from accel_train.training.guard import StepGuard

__all__ = [
    "Ballot",
    "Checkpoints",
    "Ema",
    "Evaluator",
    "GradientAnalysis",
    "ModelChanges",
    "Optimizers",
    "Reporter",
    "StepGuard",
    "build_model",
    "finish",
    "open_run",
    "to_device",
    "weigh_terms",
    "wrap_objective",
]
