"""The three promises with ordinary models, and with two processes over NCCL. A GPU's minutes go to these first."""

import pytest
from device_runs import FLAGS, HERE, LARGE, assert_resumes, needs_cuda, on_two, run
from launching import assert_close, results

MODELS = HERE / "ordinary_models.py"
SHORT = "--steps 10 --micro-batch-size 8 --checkpoint.every 3 --deterministic"


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("ResNet", "bf16"),
        ("Lstm", "no"),
        ("Llama", "bf16"),
        pytest.param("ResNet", "fp16", marks=needs_cuda),
        pytest.param("Lstm", "bf16", marks=needs_cuda),
        pytest.param("Llama", "no", marks=needs_cuda),
    ],
)
def test_killed_model_ends_on_the_same_bits(out, other, model, precision):
    assert_resumes(f"{MODELS}:{model}", out, other, f"{SHORT} --precision {precision} --ema-decay 0.9")


@on_two
@pytest.mark.parametrize(
    ("task", "flags", "how", "tolerance"),
    [
        ("Contrastive", FLAGS, "DDP", 1e-5),
        (f"{LARGE}:Uneven", f"{FLAGS} --distributed.shard --eval.best mse --eval.every 6", "FSDP2", 1e-5),
        (f"{MODELS}:Lstm", SHORT, "DDP", 1e-4),
        (f"{MODELS}:Llama", f"{SHORT} --distributed.shard", "FSDP2", 1e-4),
        (f"{MODELS}:Llama", f"{SHORT} --distributed.exact-sum --precision bf16", "2 processes", 0),
    ],
    ids=["batch losses", "sharded", "LSTM", "sharded Llama", "exact sums"],
)
def test_two_processes_equal_one(out, other, task, flags, how, tolerance):
    output = run(task, out, flags, 2)
    assert how in output
    assert "find_unused_parameters" not in output
    run(task, other, flags)
    assert_close(out, other, tolerance)
    scores = [{name: value for name, value in results(each).items() if "val/" in name} for each in (out, other)]
    assert scores[0]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


@on_two
def test_sharded_bf16_run_resumes(out, other):
    assert_resumes(f"{LARGE}:Uneven", out, other, f"{FLAGS} --distributed.shard --precision bf16 --eval.every 5", 2)


@needs_cuda
@on_two
def test_synchronised_batch_norm_equals_one_process_with_the_whole_batch(out, other):
    flags = "--task.batch-norm --steps 8 --optim.name sgd --optim.lr 0.05 --deterministic"
    run("Regression", out, f"{flags} --distributed.sync-batch-norm", 2)
    run("Regression", other, flags)
    assert_close(out, other, tolerance=1e-4)
