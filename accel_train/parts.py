"""The parts that `loop.py` is made of. A copy of the loop takes them from here, and these names stay."""

from accel_train.base.batches import to_device
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.evaluation.evaluator import ModelEvaluator
from accel_train.lifecycle.cadence import Cadence, Due
from accel_train.lifecycle.checkpointing import Checkpoints
from accel_train.lifecycle.finishing import announce_stop, export_model, export_task_files, write_results
from accel_train.lifecycle.opening import open_run
from accel_train.model.building import build_model
from accel_train.model.ema import Ema
from accel_train.optim.closures import Closure
from accel_train.optim.combined import build_optimizer
from accel_train.optim.schedulers import Schedules
from accel_train.reporting.reporter import Reporter
from accel_train.training.batch_losses import embed_ahead
from accel_train.training.clipping import clip_gradients
from accel_train.training.forward_pass import prepare_batch
from accel_train.training.gradient_analysis import GradientAnalysis
from accel_train.training.growth import ModelChanges
from accel_train.training.guard import NonFiniteGuard
from accel_train.training.objective import wrap_objective
from accel_train.training.step_record import StepRecord
from accel_train.training.step_result import Outcome
from accel_train.training.weighing import weigh_terms

__all__ = [
    "Cadence",
    "Checkpoints",
    "Closure",
    "Due",
    "Ema",
    "GradientAnalysis",
    "MicroBatch",
    "ModelChanges",
    "ModelEvaluator",
    "NonFiniteGuard",
    "Outcome",
    "Reporter",
    "Run",
    "Schedules",
    "StepRecord",
    "announce_stop",
    "build_model",
    "build_optimizer",
    "clip_gradients",
    "embed_ahead",
    "export_model",
    "export_task_files",
    "open_run",
    "prepare_batch",
    "to_device",
    "weigh_terms",
    "wrap_objective",
    "write_results",
]
