"""Changing the number of threads, in a fresh interpreter: the suite's own has called `torch.set_num_threads`."""

import json
import os
import subprocess
import sys

import pytest
import torch

PROGRAM = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
import torch, accel_train
from accel_train.base.torch_private import mkl_chooses_threads

def sums():
    values = torch.rand(300_001, generator=torch.Generator().manual_seed(0))
    return [torch.get_num_threads(), values.sum().item(), values.dot(values).item()]

def sums_here_and_in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return sums() + pool.submit(sums).result()

class Sums:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor(sums_here_and_in_a_thread(), dtype=torch.float64)

@dataclass
class Recording(accel_train.Task):
    def build_data(self):
        return accel_train.Data(Sums())

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def losses(self, model, batch, progress):
        seen.update(loading=batch[0].tolist(), training=sums_here_and_in_a_thread(), chooses=mkl_chooses_threads())
        return {"loss": model.weight.sum()}

seen = {"before": sums_here_and_in_a_thread()}
accel_train.fit(Recording(), out=sys.argv[1], steps=2, batch_size=2)
seen["after"] = sums_here_and_in_a_thread()
torch.set_num_threads(1)
print(json.dumps(seen | {"on one": sums_here_and_in_a_thread(), "chooses then": mkl_chooses_threads()}))
"""


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="torch has no MKL here")
def test_loading_on_one_thread_leaves_the_model_its_threads_as_in_plain_pytorch(out):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MKL_")}
    command = [sys.executable, "-c", PROGRAM, str(out)]
    done = subprocess.run(command, env=environment | {"OMP_NUM_THREADS": "2"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    if seen["before"][0] == 1:
        pytest.skip("this machine has one core")
    assert seen["loading"] == seen["on one"]
    assert seen["training"] == seen["before"]
    assert seen["after"] == seen["before"]
    assert seen["chooses"]
    assert not seen["chooses then"]
