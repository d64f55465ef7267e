"""train.py, which prints where the host has waited for the device in the four steps after FIRST_STEP."""

import json
import os
import warnings
from collections import Counter

import stand_in
import torch

import accel_train

is_real = "STAND_IN" not in os.environ
with accel_train.command() as (task, config), warnings.catch_warnings(record=True) as caught:
    for step in accel_train.run(task, config):
        if step.step == int(os.environ["FIRST_STEP"]):
            stand_in.waits.clear()
            if is_real:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
        if step.step == int(os.environ["FIRST_STEP"]) + 4:
            real = Counter(f"{w.filename}:{w.lineno}" for w in caught if "synchronizing CUDA" in str(w.message))
            print("waits:", json.dumps(real if is_real else stand_in.waits), flush=True)
            os._exit(0)
