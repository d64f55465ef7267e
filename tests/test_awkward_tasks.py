"""Tasks and commands that are in order, and easy to get wrong."""

import json
import os
import signal
from dataclasses import dataclass

import pytest
import torch
from launching import (
    Job,
    assert_same_run,
    checkpoints,
    curve,
    fit,
    forked_launcher,
    results,
    train,
    weights,
)
from tasks import Measured, Net, Regression, make_points
from test_faults import assert_all_end, has_trained

from accel_train import Data, UserError, load_model
from accel_train.storage import checkpoints as store


@dataclass
class Normalised(Regression):
    def __post_init__(self):
        self.scale = torch.ones(())

    def losses(self, model, batch, progress):
        mse = super().losses(model, batch, progress)["mse"] * (torch.nan if progress.step == 3 else 1)
        self.scale = 0.9 * self.scale + 0.1 * mse.detach()
        return {"mse": mse / self.scale}

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


@dataclass
class Buffers(Regression):
    def build_model(self):
        model, zero = Net(), torch.zeros(1)
        for name, value in {"low": zero, "high": zero, "mask": None}.items():
            model.register_buffer(name, value)
        return model

    def before_step(self, model, progress):
        if progress.step == 2:
            model.high, model.mask = torch.ones(1), torch.rand(3)


def test_buffers_that_training_makes_or_parts_resume_and_load(out, other):
    fit(Buffers(), out, steps=6, stop_at=4)
    assert_same_run(fit(Buffers(), out, steps=6), fit(Buffers(), other, steps=6))
    model = load_model(out, Buffers)
    assert (model.low.item(), model.high.item(), model.mask.shape) == (0, 1, (3,))


@dataclass
class LateBuffer(Regression):
    def before_step(self, model, progress):
        if progress.step == 2:
            model.head.register_buffer("passes", torch.zeros(()))

    def losses(self, model, batch, progress):
        if model.training and progress.step >= 2:
            model.head.passes += 1
        return {"mse": super().losses(model, batch, progress)["mse"] * (torch.nan if progress.step == 3 else 1)}


def test_skipped_step_is_undone_in_a_buffer_that_training_made(out):
    assert weights(fit(LateBuffer(), out, steps=6))["head.passes"] == 3


def test_cache_that_grows_in_evaluation_stays_grown(out):
    class Cached(Net):
        def forward(self, x):
            if len(x) > self.length:
                self.length, self.ones = len(x), torch.ones(len(x), 1)
            return super().forward(x) * self.ones[: len(x)]

    @dataclass
    class Caching(Regression):
        def build_model(self):
            model = Cached()
            model.length = 0
            model.register_buffer("ones", torch.ones(0, 1), persistent=False)
            return model

    assert list(curve(fit(Caching(), out, steps=4, batch_size=4, eval={"every": 2, "batch_size": 9}), "val/mse")) == [
        2,
        4,
    ]


def test_loss_that_takes_derivatives_is_validated(out):
    @dataclass
    class Eikonal(Regression):
        def losses(self, model, batch, progress):
            x = batch["x"].requires_grad_()
            return {"slope": torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()}

    model, x = load_model(fit(Eikonal(), out, steps=2), Eikonal), make_points(37, 1)[0]
    assert results(out)["val/slope"] == pytest.approx(Eikonal().losses(model, {"x": x}, None)["slope"].item())


def test_metrics_may_be_lists_of_unequal_lengths_and_a_model_has_figures_of_its_own(out):
    @dataclass
    class Tokens(Regression):
        def metrics(self, model, batch):
            return {"ids": [[0] * index for index in batch["index"].tolist()]}

        def summarize(self, values):
            return {"tokens": sum(map(len, values["ids"]))}

        def model_metrics(self, model):
            return {"bias": model.head.bias.sum()}

    fit(Tokens(), out, steps=1, ema_decay=0.5)
    assert results(out)["val/tokens"] == 666
    assert results(out)["val/bias"] == weights(out)["head.bias"].sum().item()


@dataclass
class Unplain(Regression):
    dtype: torch.dtype = torch.float32
    activation: type = torch.nn.ReLU
    classes: int = 0

    def build_data(self):
        self.classes = 4
        return Data(super().build_data().train, info={"width": self.train_size})


def test_fields_without_a_plain_form_or_set_by_the_data_survive(out, other, capsys):
    fit(Unplain(), out, dry_run=True)
    assert load_model(fit(Unplain(dtype=torch.float64), out, steps=1), Unplain).head.out_features == 3
    fit(Unplain(train_size=7), other, steps=1, init_from=out)
    assert "keeps the width" in capsys.readouterr().out


def test_eval_only_scores_the_run_and_not_the_weights_it_began_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, out = train("Regression", tmp_path / "first", "--steps 1 --task.width 4"), "runs/Regression"
    train("Regression", out, f"--steps 9 --task.width 4 --task.val-size 5 --init-from {first}")
    for flags in (f"--config {out}/config.yaml", "--out None"):
        train("Regression", out, f"{flags} --eval-only")
        assert results(f"{out}/eval")["val/mse"] == results(out)["val/mse"]
    with pytest.raises(UserError, match="would move --init-from"):
        train("Regression", out, f"--fresh --init-from {out}")


def test_named_checkpoint_is_gone_back_to_again_for_other_settings_and_after_a_crash(out, other, monkeypatch):
    flags = f"--steps 20 --resume {train('Regression', other, '--steps 20', stop_at=5)}/checkpoints/step-00000005"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("accel_train.lifecycle.resuming.exported_files", lambda *_: 1 / 0)
        train("Regression", out, flags)
    train("Regression", out, f"{flags} --optim.lr 0.5 --accept-changes", stop_at=15)
    train("Regression", out, f"{flags} --optim.lr 0.25 --accept-changes")
    assert curve(out, "train/lr") == {10: 0.25, 20: 0.25}
    assert len({json.loads((folder / "run.json").read_text())["run_id"] for folder in (out, other)}) == 2


def test_signal_in_the_evaluation_that_stops_a_run_early_loses_nothing(out, other):
    @dataclass
    class Signalled(Measured):
        def metrics(self, model, batch):
            if os.environ.pop(f"SIGNAL_AT_{self.step + 1}", None):
                os.kill(os.getpid(), signal.SIGTERM)
            return super().metrics(model, batch)

        def before_step(self, model, progress):
            self.step = progress.step

        step = -1

    settings = {"eval": {"every": 2, "best": "index", "direction": "min", "patience": 1}}
    os.environ["SIGNAL_AT_4"] = "yes"
    with pytest.raises(BaseException, match="SIGTERM"):
        fit(Signalled(), out, steps=20, **settings)
    assert store.read_manifest(out / "checkpoints" / "step-00000004")["state"]["validated_step"] == 2
    assert_same_run(fit(Signalled(), out, steps=20, **settings), fit(Signalled(), other, steps=20, **settings))
    assert [results(fit(Signalled(), folder, steps=30, **settings))["step"] for folder in (out, other)] == [6, 6]


def test_term_names_are_checked_across_restarts_and_phases(out, other):
    @dataclass
    class Early(Regression):
        def losses(self, model, batch, progress):
            terms = super().losses(model, batch, progress)
            return terms | ({"early": terms["mse"] / 2} if progress.phase == "a" else {})

    fit(Early(), out, loss_weights={"early": 0.1}, phases={"a": {"steps": 2}, "b": {"steps": 2}})
    assert results(out)["step"] == 4
    train("Regression", other, "--steps 30", stop_at=25)
    with pytest.raises(UserError, match="Did you mean mse"):
        train("Regression", other, "--steps 30 --loss-weights mes 2 --accept-changes")


def test_run_in_phases_saves_when_its_launcher_dies(out):
    flags = "--phases a steps=100000 b steps=1 --checkpoint.every None --log.every 1"
    job = Job("Regression", out, flags, via=forked_launcher("cpu"), env={"STEP_SECONDS": 0.3})
    job.wait_until(has_trained(out))
    family = job.family()
    job.processes[0].kill()
    assert_all_end(family)
    assert checkpoints(out / "phases" / "a") == [max(curve(out, "train/loss"))]
