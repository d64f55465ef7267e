"""The parts that `loop.py` is made of. A copy of the loop imports them from here, and these names stay."""

from accel_train.checkpoint.saving import Checkpoints
from accel_train.data.batches import to_device
from accel_train.ema import Ema
from accel_train.evaluation import Evaluator
from accel_train.finishing import finish
from accel_train.gradients import GradientAnalysis
from accel_train.growth import ModelChanges
from accel_train.guard import StepGuard
from accel_train.model import build_model
from accel_train.objective import weigh_terms, wrap_objective
from accel_train.optim import Optimizers
from accel_train.reporting.reporter import Reporter
from accel_train.startup import open_run
from accel_train.vote import Ballot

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
