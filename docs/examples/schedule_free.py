"""A schedule-free optimizer. The run calls its train() and eval(), so validation and exports get its average."""

from dataclasses import dataclass

from blobs import Blobs
from schedulefree import AdamWScheduleFree


@dataclass
class ScheduleFree(Blobs):
    def build_optimizer(self, model):
        return AdamWScheduleFree(model.parameters(), lr=0.03, warmup_steps=3)
