"""`radiance` with pose refinement.

accelerate launch train.py docs/examples/refined_radiance.py --task.data path/to/lego
"""

from dataclasses import dataclass

import torch
from torch import nn

from accel_train.recipes.radiance import Radiance


@dataclass
class RefinedRadiance(Radiance):
    def default_settings(self):
        settings = super().default_settings()
        settings["optim"]["groups"]["poses"] = {"lr_scale": 0.005}
        return settings

    def build_model(self):
        model = super().build_model()
        model.poses = nn.Parameter(torch.zeros(self.data_info["photos"], 6))
        return model

    def losses(self, model, batch, progress):
        return super().losses(model, batch.moved(model.poses), progress)
