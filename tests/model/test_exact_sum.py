"""--distributed.exact-sum gives the same bits on any power of two of processes."""

import pytest
from launching import ROOT, Job, assert_close, curve, train

from accel_train import UserError

EXACT = f"{ROOT}/tests/cluster_tasks.py:Exact"
FLAGS = (
    "--steps 16 --batch-size 24 --micro-batch-size 2 --task.dropout 0.2 --optim.clip 0.3 --optim.lr 0.02 "
    "--ema-decay 0.9 --log.every 1"
)


@pytest.fixture(scope="module")
def on_one(tmp_path_factory):
    return train(EXACT, tmp_path_factory.mktemp("one"), f"{FLAGS} --distributed.exact-sum")


@pytest.mark.parametrize("processes", [2, 4])
def test_same_bits_as_on_one_process(out, on_one, processes):
    Job(EXACT, out, f"{FLAGS} --distributed.exact-sum", processes).succeed()
    assert_close(out, on_one, tolerance=0)
    assert curve(out, "train/grad_norm") == curve(on_one, "train/grad_norm")


def test_same_bits_across_resumes_on_other_counts(out, on_one):
    flags = f"{FLAGS} --distributed.exact-sum"
    Job(EXACT, out, flags, 4, env={"FAULT": "step 3 SIGTERM"}).fail()
    Job(EXACT, out, flags, 2, env={"FAULT": "step 9 SIGTERM"}).fail()
    assert_close(train(EXACT, out, flags), on_one, tolerance=0)


def test_same_bits_with_several_buckets(out, other):
    flags = "--steps 2 --micro-batches 4 --task.width 600 --distributed.bucket-mb 1 --distributed.exact-sum"
    Job("Regression", out, flags, processes=2).succeed()
    assert_close(out, train("Regression", other, flags), tolerance=0)


def test_it_is_the_plain_sum_which_itself_rounds_differently_when_split(out, other, on_one):
    assert_close(train(EXACT, out, FLAGS), on_one)
    Job(EXACT, other, FLAGS, 2).succeed()
    with pytest.raises(AssertionError):
        assert_close(out, other, tolerance=0)


@pytest.mark.parametrize(
    ("task", "flags", "named"),
    [
        ("Regression", "", "Add --micro-batch-size"),
        ("Regression", "--micro-batches 2 --task.batch-norm", "forward passes update .body.1.num_batches_tracked"),
        ("Regression", "--micro-batches 2 --precision fp16", "--precision fp16"),
        ("Regression", "--micro-batches 2 --minutes 1", "--minutes"),
        ("Regression", "--micro-batches 2 --optim.name lbfgs", "closure"),
        ("Everything", "--micro-batches 2", "the task's state_dict"),
        ("Contrastive", "--micro-batches 2", "batch_losses"),
        ("Streamed", "--micro-batches 2 --task.sharded", "shards or splits itself"),
    ],
)
def test_what_it_cannot_cover_is_refused_by_name(out, task, flags, named):
    with pytest.raises(UserError, match=named):
        train(task, out, f"{flags} --distributed.exact-sum")
