"""What a launch takes from the machine and the launcher around it."""

import gc
import os
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch
from launching import Job, fit, train, weights
from tasks import Points, task_with

import accel_train
from accel_train import UserError
from accel_train.runtime.accelerator import interface_to_peers
from accel_train.runtime.collectives import is_lost_peer
from accel_train.runtime.threads import share_of_cores


@pytest.mark.parametrize(
    ("main", "local", "expected"), [("node1", "1", "eth0"), ("node1", "2", None), ("127.0.0.1", "1", None)]
)
def test_gloo_gets_a_real_interface_when_the_host_name_is_a_loopback_address(monkeypatch, main, local, expected):
    addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.5"}
    found = {name: [SimpleNamespace(family=socket.AF_INET, address=own)] for name, own in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(found, SimpleNamespace(isup=True)))
    connect = socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: connect(self, ("127.0.1.1", address[1])))
    for name, value in {"MASTER_ADDR": main, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": local}.items():
        monkeypatch.setenv(name, value)
    assert interface_to_peers() == expected


@pytest.mark.parametrize(
    ("slurm", "threads"),
    [({}, 2), ({"SLURM_CPUS_PER_TASK": "8"}, 8), ({"SLURM_CPU_BIND_LIST": "0xFF,0xFF00"}, 8)],
)
def test_cores_that_slurm_has_bound_are_not_divided_again(monkeypatch, slurm, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.delenv("OMP_NUM_THREADS")
    for name, value in (slurm | {"LOCAL_WORLD_SIZE": "4", "SLURM_LOCALID": "0"}).items():
        monkeypatch.setenv(name, value)
    assert share_of_cores() == threads


def test_lost_peer_is_known_from_nccl_too():
    error = torch.distributed.DistBackendError("NCCL error: remote process exited or there was a network error")
    assert is_lost_peer(error)
    assert not is_lost_peer(RuntimeError("Broken pipe"))


def test_launchers_accumulation_is_refused_unless_it_is_the_runs(out, other, monkeypatch, capsys):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    with pytest.raises(UserError, match="gradient_accumulation_steps 4 is not used"):
        train("Regression", out, "--steps 1")
    train("Regression", other, "--steps 1 --micro-batches 4")
    assert not capsys.readouterr().err


def test_worker_never_collects_its_parents_garbage(out, tmp_path):
    class Handle:
        def __del__(self):
            (tmp_path / f"freed-by-{os.getpid()}").touch()

    class Collecting(Points):
        def __getitem__(self, index):
            gc.collect()
            return super().__getitem__(index)

    gc.disable()
    try:
        cycle = Handle()
        cycle.itself = cycle
        del cycle
        fit(task_with(build_data=lambda _: accel_train.Data(Collecting(8, 0))), out, steps=1, batch_size=2, workers=1)
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.glob("freed-*")] == [f"freed-by-{os.getpid()}"]


def test_transformers_loads_its_weights_on_every_process_under_an_fsdp_config(out, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "dino")
    flags = f"--task.size 32 24 --task.width 32 --task.layers 1 --task.encoder {tmp_path}/dino --optim.name adamw"
    fsdp = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    Job("multiview", out, f"{flags} --steps 2 --eval.samples 2 --checkpoint.no-leave-out-frozen", 2, env=fsdp).succeed()
    ours = {name.removeprefix("encoder.backbone."): tensor for name, tensor in weights(out).items()}
    assert all(torch.equal(ours[name], tensor) for name, tensor in weights(tmp_path / "dino").items() if name in ours)
    assert "embeddings.cls_token" in ours
