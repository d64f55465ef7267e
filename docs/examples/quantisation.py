"""Quantisation-aware training with torch.ao.quantization."""

from dataclasses import dataclass

from blobs import Blobs
from torch import nn
from torch.ao import quantization


@dataclass
class Quantised(Blobs):
    observe_every_batch: bool = False
    """As torch's tutorial does. The ranges then depend on the micro-batches, as batch norm's statistics do."""

    def build_data(self):
        data = super().build_data()
        self.calibration = data.train.tensors[0][:64]
        return data

    def build_model(self):
        model = nn.Sequential(quantization.QuantStub(), super().build_model(), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    def before_step(self, model, progress):
        if not self.observe_every_batch:  # the same samples on every process, so any split gives the same ranges
            model.apply(quantization.enable_observer)
            model(self.calibration.to(next(model.parameters()).device))
            model.apply(quantization.disable_observer)
