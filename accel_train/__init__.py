"""One explicit training loop on Accelerate. The loop itself is `accel_train.loop.train`."""

from accel_train.base import launcher as launcher  # these two first: see their docstrings
from accel_train.base import spinning as spinning

# isort: split
from accel_train.base.errors import Interrupted, UserError, import_extra
from accel_train.commands.entry import command
from accel_train.config.feedback import Validation
from accel_train.config.schema import Config
from accel_train.media import Figure, Image, Media, Mesh, Text, Video, Viewpoint
from accel_train.model.exporting import load_model
from accel_train.model.statistics import Statistic
from accel_train.optim.rows import with_rows
from accel_train.task import Data, Progress, Task
from accel_train.training.step_result import Step
from accel_train.workflows.dispatch import configure, fit, run, validations
from accel_train.workflows.prediction import predict

__all__ = [
    "Config",
    "Data",
    "Figure",
    "Image",
    "Interrupted",
    "Media",
    "Mesh",
    "Progress",
    "Statistic",
    "Step",
    "Task",
    "Text",
    "UserError",
    "Validation",
    "Video",
    "Viewpoint",
    "command",
    "configure",
    "fit",
    "import_extra",
    "load_model",
    "predict",
    "run",
    "validations",
    "with_rows",
]
