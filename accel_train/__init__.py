"""One explicit training loop on Accelerate. The loop itself is `accel_train.loop.train`."""

from accel_train import launcher as launcher  # first: see its docstring
from accel_train.cli import command
from accel_train.config import Config
from accel_train.driver import run
from accel_train.errors import Interrupted, UserError, import_extra
from accel_train.exporting import load_model
from accel_train.media import Figure, Image, Media, Mesh, Text, Video
from accel_train.settings import configure
from accel_train.steps import Step
from accel_train.task import Data, Progress, Task

__all__ = [
    "Config",
    "Data",
    "Figure",
    "Image",
    "Interrupted",
    "Media",
    "Mesh",
    "Progress",
    "Step",
    "Task",
    "Text",
    "UserError",
    "Video",
    "command",
    "configure",
    "import_extra",
    "load_model",
    "run",
]
