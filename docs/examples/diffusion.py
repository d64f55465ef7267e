"""A diffusers UNet with its noise scheduler, its learning-rate schedule and an EMA."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup

import accel_train

NOISE = DDPMScheduler(num_train_timesteps=1000)


@dataclass
class Stripes(accel_train.Task):
    def default_settings(self):
        return {"steps": 300, "batch_size": 16, "optim": {"lr": 2e-3, "clip": 1.0}, "ema_decay": 0.999}

    def build_data(self):
        images = (torch.arange(8) + 2 * torch.pi * torch.rand(272, 1, 1, 1)).sin().expand(-1, 1, 8, 8)
        return accel_train.Data(train=images[:256], val=images[256:])

    def build_model(self):
        blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
        sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2, "add_attention": False}
        return UNet2DModel(sample_size=8, in_channels=1, out_channels=1, **blocks, **sizes)

    def build_scheduler(self, optimizer, total_steps):
        return get_cosine_schedule_with_warmup(optimizer, total_steps // 4, total_steps)

    def losses(self, model, images, progress):
        noise, times = torch.randn_like(images), torch.randint(1000, (len(images),), device=images.device)
        return {"mse": F.mse_loss(model(NOISE.add_noise(images, noise, times), times).sample, noise)}

    def export_files(self, model, folder):
        model.save_pretrained(folder / "unet")  # it has the EMA's weights here
