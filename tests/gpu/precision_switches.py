"""Runs with --cuda.tf32 after each way of setting torch's precision, and prints what the switches were."""

import json
import sys

import torch
from tasks import task_with

import accel_train

matmul, seen = torch.backends.cuda.matmul, {"in the run": [], "after": []}


def fit(name):
    task = task_with(before_step=lambda *_: seen["in the run"].append(matmul.fp32_precision))
    accel_train.fit(task, out=f"{sys.argv[-1]}/{name}", steps=1, cuda={"tf32": True})


fit("default")
seen["after"].append(torch.get_float32_matmul_precision())
matmul.fp32_precision = "tf32"
fit("newer")
seen["after"].append(matmul.fp32_precision)
torch.set_float32_matmul_precision("medium")
fit("older")
seen["after"].append(torch.get_float32_matmul_precision())
print(json.dumps(seen))
