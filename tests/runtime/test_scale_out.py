"""Launch configs, several machines, SLURM and sharding."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from launching import (
    ROOT,
    TASKS,
    Job,
    assert_close,
    assert_same_run,
    checkpoints,
    curve,
    forked_launcher,
    free_port,
    launcher,
    results,
    train,
    weights,
)

FLAGS = "--task.dropout 0.2 --task.noise 0.1 --steps 12 --batch-size 24 --micro-batch-size 4 --optim.lr 0.01"
SHARDED = f"{FLAGS} --ema-decay 0.9 --optim.clip 0.5 --optim.clip-modules head 0.2 --eval.every 4 --eval.best mse"
SHARDED += " --task.test-size 1 --eval.batch-size 5 --media.train-every 3"


def test_without_a_config_one_process_gets_all_cores_unless_the_user_chose(out, other):
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
    [(_, _, threads)] = (
        Job("Regression", out, "--steps 1", via=launcher(None), env={"OMP_NUM_THREADS": None}).succeed().trainers()
    )
    assert threads == cores
    assert Job("Regression", other, "--steps 1", via=launcher(None)).succeed().trainers()[0][2] == 1


def test_two_launchers_train_as_one_run(out, other):
    port, flags = free_port(), f"{FLAGS} --distributed.no-find-unused-parameters --distributed.bucket-views"
    flags += " --distributed.bucket-mb 1 --distributed.no-broadcast-buffers --distributed.backend gloo"
    machines = [
        forked_launcher("multi_machine", "--machine_rank", rank, "--main_process_port", port) for rank in (0, 1)
    ]
    jobs = [Job("Regression", out, flags, processes=2, via=via) for via in machines]
    assert [len(job.succeed().trainers()) for job in jobs] == [1, 1]
    assert_close(out, train("Regression", other, FLAGS))


def test_slurm_script_saves_requeues_and_finishes(out, other, tmp_path):
    """With stand-ins that follow srun's rules: when one task fails it kills the others, and reports their signal."""
    tasks = 'for n in 0 1; do SLURM_PROCID=$n SLURM_LOCALID=$n "$@" & done'
    programs = {
        "srun": f"shift; {tasks}; wait -n && wait -n && exit 0; kill -KILL $(jobs -p) 2>/dev/null; wait; exit 137",
        "scontrol": f'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> {tmp_path}/calls; fi',
        "python": f'exec {sys.executable} "$@"',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": "7", "JOB_NODELIST": "here", "NTASKS": "2", "NNODES": "1", "NODEID": "0"}
    env = os.environ | {f"SLURM_{name}": value for name, value in slurm.items()}
    env |= {"PATH": f"{tmp_path}:{env['PATH']}", "MASTER_PORT": str(free_port()), "FAULT": "step 4 SIGUSR1"}
    command = ["bash", "launch_configs/slurm.sbatch", f"{TASKS}:Regression", "--out", out, *FLAGS.split()]
    assert subprocess.run(command, cwd=ROOT, env=env, timeout=200).returncode == 128 + signal.SIGKILL
    assert checkpoints(out) == [5]
    subprocess.run(command, cwd=ROOT, env=env, timeout=200, check=True)
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
    assert json.loads((out / "run.json").read_text())["launches"][-1]["processes"] == 2
    assert_close(out, train("Regression", other, FLAGS))


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    return train("Measured", tmp_path_factory.mktemp("whole"), SHARDED)


def test_sharded_run_equals_a_plain_one_and_resumes_bit_for_bit(out, other, unsharded):
    Job("Measured", out, f"{SHARDED} --precision no", processes=2, via=forked_launcher("fsdp")).succeed()
    shards = [torch.load(path) for path in sorted(out.glob("checkpoints/step-00000012/shard-*"))]
    assert [shard["model"]["head.weight"]["__shard__"].shape for shard in shards] == [(2, 16), (1, 16)]
    assert_close(out, unsharded)
    assert_close(weights(out, "best.safetensors"), weights(unsharded, "best.safetensors"))
    assert json.loads((out / "bias.txt").read_text()) == weights(out, "best.safetensors")["head.bias"].tolist()
    assert results(out) == pytest.approx(results(unsharded), rel=1e-4)

    Job("Measured", other, f"{SHARDED} --distributed.shard", processes=2, env={"FAULT": "step 10 SIGKILL"}).fail()
    Job("Measured", other, f"{SHARDED} --distributed.shard", processes=2).succeed()
    assert_same_run(out, other)


def test_sharded_checkpoint_resumes_on_other_process_counts(out, unsharded):
    flags = f"{SHARDED} --distributed.shard"
    train("Measured", out, flags, stop_at=2)
    Job("Measured", out, flags, processes=2, env={"FAULT": "step 4 SIGTERM"}).fail()
    Job("Measured", out, flags, processes=3, env={"FAULT": "step 8 SIGTERM"}).fail()
    assert len(list(out.glob("checkpoints/step-00000009/shard-*-of-00003.pt"))) == 3
    assert_close(train("Measured", out, flags), unsharded)
    assert curve(out, "val/mse") == pytest.approx(curve(unsharded, "val/mse"), rel=1e-4)


@pytest.mark.parametrize(
    ("task", "flags", "named"),
    [
        ("Growing", "--distributed.shard", "replaces a parameter (grid)"),
        ("Masked", "--distributed.shard --micro-batch-size 1", "count of 0"),
        ("Regression", "--distributed.shard --precision fp16", "--precision fp16"),
        ("Regression", "--distributed.shard --distributed.shard-modules Liner", "'Liner'"),
        ("Premade", "--distributed.shard --steps 2", "an export of a model that exists before build_model"),
        ("Regression", "--distributed.sync-batch-norm", "needs GPUs"),
    ],
)
def test_combination_that_cannot_work_is_refused_by_name(out, task, flags, named):
    output = Job(task, out, flags, processes=2).fail().output
    assert output.count(named) == 1
    assert "Traceback" not in output


def test_evaluation_leaves_a_sharded_bf16_run_as_it_is(out, other):
    flags = f"{FLAGS} --distributed.shard --precision bf16 --freeze body"
    Job("Measured", out, f"{flags} --eval.every 3", processes=2).succeed()
    Job("Measured", other, flags, processes=2).succeed()
    assert_close(out, other, tolerance=0)


def test_large_layers_that_are_sharded_by_their_class_train_as_whole_ones(out, other):
    flags = "--steps 2 --micro-batches 2 --task.width 1100 --optim.name sgd"
    Job("Regression", out, f"{flags} --distributed.shard --distributed.shard-modules Linear", processes=2).succeed()
    assert_close(out, train("Regression", other, flags))


def test_refusal_that_the_first_process_finds_is_printed_once(out):
    train("Regression", out, "--steps 2 --phases a steps=1 b steps=1")
    output = Job("Regression", out, "--steps 2", processes=2).fail().output
    assert output.count("holds a run in phases") == 1
    assert "Traceback" not in output
