import pytest
import torch
from launching import ROOT, Job, on_gpu


@pytest.fixture(scope="session")
def two_processes(tmp_path_factory):
    """Skips if they would share one GPU, and NCCL cannot connect them there. The probe is plain PyTorch."""
    if torch.cuda.device_count() != 1:
        return
    probe = Job("none", tmp_path_factory.mktemp("probe"), "", 2, env=on_gpu(), script=ROOT / "tests/gpu/nccl_probe.py")
    try:
        probe.wait(45)
    except AssertionError:
        pytest.skip(f"NCCL does not connect two processes on one GPU within 45 s: {probe.output[-400:]}")
    if probe.status:
        pytest.skip(f"NCCL does not connect two processes on one GPU: {probe.output[-400:]}")
