"""Losses over the whole global batch, against plain PyTorch on that batch."""

import itertools

import pytest
import torch
from launching import Job, assert_close, curve, fit, records, results, train, weights
from tasks import Contrastive, Coupled, contrastive, make_points, task_with

from accel_train import Task, UserError

FLAGS = "--steps 4 --optim.name sgd --optim.lr 0.2 --loss-weights smooth 0.5 --log.every 1"


def terms_of(model, x, y, mask):
    found = model(x)
    mse = (found - y).square()[mask].mean()
    return {"mse": mse, "nce": contrastive(model, found, y), "smooth": found.diff(dim=0).square().mean()}


def plain(folder, flags):
    """The order of samples is taken from a run; all else is by hand."""
    task, orders = Contrastive(budget=20 if "budget" in flags else 0), []
    spy = task_with(
        Contrastive, batch_losses=lambda _, m, e, p: (orders.append(e["index"]), task.batch_losses(m, e, p))[1]
    )
    spy.budget = task.budget
    fit(spy, folder, steps=4, **({"micro_batches": 4} if task.budget else {"batch_size": 24}))
    torch.manual_seed(0)
    model, points, losses = Coupled(), make_points(100, 0), []
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for order in orders[:4]:
        terms = terms_of(model, *(values[order] for values in points))
        optimizer.zero_grad()
        (loss := terms["mse"] + terms["nce"] + 0.5 * terms["smooth"]).backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


@pytest.mark.parametrize(
    ("flags", "processes", "tolerance"),
    [
        ("--batch-size 24", 1, 1e-5),
        ("--batch-size 24 --micro-batch-size 1", 1, 1e-5),
        ("--batch-size 24", 2, 1e-5),
        ("--batch-size 24 --micro-batch-size 4", 3, 1e-5),
        ("--batch-size 24 --micro-batch-size 6 --distributed.shard", 2, 1e-5),
        ("--task.budget 20 --micro-batches 4", 2, 1e-5),
        ("--batch-size 24 --micro-batch-size 6 --precision bf16", 2, 2e-2),
    ],
)
def test_any_split_gives_the_gradient_of_the_whole_batch(out, other, flags, processes, tolerance):
    Job("Contrastive", out, f"{FLAGS} {flags}", processes).succeed()
    model, losses = plain(other, flags)
    assert_close(out, model.state_dict(), tolerance)
    assert abs(model.temperature.item() - 1) > 0.02
    assert list(curve(out, "train/loss").values()) == pytest.approx(losses, rel=tolerance)
    size, points = 32 if "budget" in flags else 24, make_points(37, 1)
    batches = list(zip(*(values.split(size) for values in points), strict=True))
    expected = sum(terms_of(model, *batch)["nce"].item() * len(batch[0]) for batch in batches) / 37
    assert results(out)["val/nce"] == pytest.approx(expected, rel=tolerance)


def test_fp16s_scale_is_applied_once(out, other):
    flags = "--batch-size 24 --micro-batch-size 6 --optim.name sgd --optim.lr 0 --steps 12 --log.every 1"
    train("Contrastive", out, f"{flags} --precision fp16"), train("Contrastive", other, flags)
    assert results(out)["train/grad_norm"] == pytest.approx(results(other)["train/grad_norm"], rel=1e-2)


def test_second_pass_draws_the_same_dropout_and_leaves_buffers_to_one_pass(out, other):
    seen = {True: [], False: []}

    def embed(self, model, batch, progress):
        embeddings = Contrastive.embed(self, model, batch, progress)
        if model.training:
            seen[torch.is_grad_enabled()].append(embeddings["found"].detach())
        return embeddings

    task = task_with(Contrastive, embed=embed, losses=Task.losses, counts=Task.counts)
    task.dropout, task.batch_norm = 0.5, True
    fit(task, out, steps=1, micro_batch_size=8)
    assert len(seen[True]) == 4
    assert weights(out)["body.1.num_batches_tracked"] == 4
    torch.testing.assert_close(seen[False], seen[True][1:], rtol=0, atol=0)
    seen[False].clear()
    fit(task, other, steps=1)
    assert not seen[False]  # one micro-batch needs one pass


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"embed": lambda _, model, batch, p: model(batch["x"])}, "embed must return"),
        ({"embed": lambda _, model, batch, p: {"mean": model(batch["x"]).mean(0)}}, "one row per sample"),
        ({"embed": lambda _, m, b, p: {"cut": b["x"].repeat(1, 30)[:, : b["index"][0] + 1]}}, "cannot be joined"),
        ({"batch_losses": lambda _, m, e, p: {"mse": e["found"].mean()}}, "Use other names"),
        ({"embed": Task.embed, "losses": Task.losses}, "both embed"),
    ],
)
def test_mistake_is_named(out, methods, message):
    with pytest.raises(UserError, match=message):
        fit(task_with(Contrastive, **methods), out, steps=1, micro_batch_size=8)


@pytest.mark.parametrize("processes", [1, 2])
def test_gradient_analysis_gives_a_batch_loss_the_gradient_that_trains(out, processes):
    flags = "--steps 1 --micro-batches 4 --log.gradients-every 1 --log.every 1"
    train("Contrastive", out, flags) if processes == 1 else Job("Contrastive", out, flags, processes).succeed()
    analysed, trained = records(out)[:2]
    norms = {name.split("/")[1]: value for name, value in analysed.items() if name.endswith("/norm")}
    assert {"nce", "smooth"} < norms.keys()
    squares = sum(norm**2 for norm in norms.values())
    for first, second in itertools.combinations(sorted(norms), 2):
        squares += 2 * analysed[f"gradients/cosine/{first}-{second}"] * norms[first] * norms[second]
    assert squares**0.5 == pytest.approx(trained["train/grad_norm"], rel=1e-4)


def test_task_that_calls_collectives_is_evaluated_as_on_one_process(out, other):
    flags = "--steps 2 --eval.batch-size 16 --media.train-every 1"
    Job("Gathering", out, flags, processes=2).succeed()
    expected = results(train("Gathering", other, flags))
    assert {name: results(out)[name] for name in ("val/gathered", "val/one", "train/gathered")} == pytest.approx(
        {name: expected[name] for name in ("val/gathered", "val/one", "train/gathered")}
    )


@pytest.mark.parametrize("keeps", ["nothing", "attribute", "global"])
def test_metric_object_counts_each_sample_once_or_is_refused(out, keeps):
    job = Job("Tallying", out, f"--steps 1 --eval.batch-size 5 --task.keeps {keeps}", processes=2)
    if keeps == "global":
        assert "summarize gives another samples" in job.fail().output
    else:
        job.succeed()
        assert results(out)["val/samples"] == 37
