"""The three promises, against plain PyTorch and with real processes."""

import pytest
import torch
from launching import Job, assert_close, assert_same_run, checkpoints, curve, forked_launcher, results, train, weights
from tasks import Net, make_points

NOISY = "--task.dropout 0.2 --task.noise 0.1 --steps 24 --batch-size 16 --micro-batch-size 4 --optim.lr 0.01"
OFTEN = "--checkpoint.every 5 --log.every 3 --eval.every 4"


def test_one_process_equals_a_plain_pytorch_loop(out):
    flags = (
        "--steps 20 --batch-size 100 --optim.lr 0.01 --optim.weight-decay 0.1 --optim.clip 0.3 --log.every 1 --seed 5"
    )
    Job("Regression", out, flags, via=forked_launcher("cpu")).succeed()

    torch.manual_seed(5)
    model, (x, y, _), losses = Net(), make_points(100, 0), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        losses.append(loss.item())
    assert_close(out, model.state_dict())
    assert list(curve(out, "train/loss").values()) == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("workers", [0, 2])
def test_killed_run_ends_on_the_same_weights(out, other, workers):
    flags = f"{NOISY} {OFTEN} --task.batch-norm --ema-decay 0.9"
    assert Job("Growing", out, f"{flags} --workers {workers}", env={"FAULT": "step 17 SIGKILL"}).wait().status == -9
    assert checkpoints(out)
    assert "Resuming" in Job("Growing", out, f"{flags} --workers {workers}").succeed().output
    assert_same_run(out, train("Growing", other, flags))


def test_two_processes_equal_one_also_after_a_parameter_is_resized(out, other):
    flags = f"{NOISY} {OFTEN} --ema-decay 0.9"
    job = Job("Growing", out, flags, processes=2, via=forked_launcher("cpu_ddp")).succeed()
    assert len(job.trainers()) == 2
    train("Growing", other, flags)
    assert weights(out)["grid"].shape == (8, 3)
    assert_close(out, other)
    for key in ("train/loss", "train/grad_norm", "val/mse"):
        assert curve(out, key) == pytest.approx(curve(other, key), rel=1e-4)


def test_run_moves_from_two_processes_to_one_and_then_to_four(out, other):
    flags = f"{NOISY} {OFTEN} --ema-decay 0.9"
    Job("Growing", out, flags, processes=2, env={"FAULT": "step 6 SIGTERM 1"}).fail()
    assert checkpoints(out)[-1] == 7
    train("Growing", out, flags, stop_at=14)
    Job("Growing", out, flags, processes=4, via=forked_launcher("cpu_ddp", "--num_processes", 4)).succeed()
    assert_close(out, train("Growing", other, flags))
    assert curve(out, "train/loss") == pytest.approx(curve(other, "train/loss"), rel=1e-4)


@pytest.mark.parametrize(("micro", "processes"), [(100, 1), (20, 1), (1, 1), (2, 2)])
def test_masked_loss_gives_the_same_weights_for_any_micro_batch_size(out, micro, processes):
    flags = f"--steps 5 --batch-size 100 --micro-batch-size {micro} --optim.name sgd --optim.lr 0.1"
    train("Masked", out, flags) if processes == 1 else Job("Masked", out, flags, processes).succeed()

    torch.manual_seed(0)
    model, (x, y, mask) = Net(), make_points(100, 0)
    assert (~mask.any(1)).sum() > 20
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (model(x) - y).square()[mask].mean().backward()
        optimizer.step()
    assert_close(out, model.state_dict())
    x, y, mask = make_points(37, 1)
    assert results(out)["val/loss"] == pytest.approx((model(x) - y).square()[mask].mean().item(), rel=1e-5)


@pytest.mark.parametrize("size", [37, 1])
def test_each_validation_sample_counts_once_on_two_processes(out, size):
    Job("Measured", out, f"--steps 2 --task.val-size {size} --eval.batch-size 5 --workers 2", processes=2).succeed()
    model, (x, y, _) = Net(), make_points(size, 1)
    model.load_state_dict(weights(out))
    assert results(out)["val/mse"] == pytest.approx((model(x) - y).square().mean().item(), rel=1e-6)
    assert results(out)["val/index"] == (size - 1) / 2


def test_looking_at_a_run_never_changes_it(out, other):
    flags = f"{NOISY} --task.batch-norm --ema-decay 0.9 --task.test-size 3"
    train("Everything", out, f"{flags} --eval.every None --checkpoint.never")
    looks = "--eval.every 1 --eval.at-start --eval.test-every 2 --media.train-every 2 --log.gradients-every 2 --profile"
    assert_close(out, train("Everything", other, f"{flags} {looks}"), tolerance=0)


def test_seed_changes_the_run(out, other):
    train("Regression", out, NOISY), train("Regression", other, f"{NOISY} --seed 1")
    assert (weights(out)["head.weight"] - weights(other)["head.weight"]).abs().max() > 0.01
