"""A plain Accelerate script, up to its first step."""

import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(log_with="tensorboard", project_dir=sys.argv[1])
accelerator.init_trackers("run")
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
loader = DataLoader(TensorDataset(torch.randn(8192, 32), torch.randn(8192, 1)), 32, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
next(iter(loader))
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0], flush=True)
os._exit(0)
