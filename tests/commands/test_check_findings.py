"""The single judgements of `accel-train check`, in this process where they need no fresh one."""

import os
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from launching import TASKS
from planted import Summed
from tasks import Measured, Net, Points, Regression, Sampled, Streamed, task_with

from accel_train import Data, UserError, configure
from accel_train.base.hazards import Hazard
from accel_train.commands.check import probes, runs
from accel_train.commands.check.findings import Finding, judge_settings
from accel_train.commands.check.splitting import WithoutChance
from accel_train.commands.check.trials import NotDeterministic, Trials, _subject
from accel_train.diagnostics.determinism import NotDeterministicError


@pytest.fixture
def subject(out):
    def of(task, flags=""):
        return replace(_subject([f"{TASKS}:Regression", *flags.split()], out, is_strict=False), task=task)

    return of


def summed(base, **fields):
    return replace(task_with(base, losses=Summed.losses), **fields)


def with_gamma_noise(self, model, batch, progress):
    noise = torch.distributions.Gamma(1.0, 1.0).sample(batch["y"].shape)
    return {"mse": (model(batch["x"]) - batch["y"] * noise).square().mean()}


def without_validation(self):
    return Data(Points(100, 0))


def of_the_head(self, model):
    return torch.optim.SGD(model.head.parameters(), 0.1)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (Streamed(train_size=20), {"overlap": ("FAULT", "20 of 37")}),
        (summed(Streamed), {"overlap": ("FAULT", "37 of 37"), "micro-batch size": ("FAULT", "is a sum")}),
        (Sampled(), {}),
        (summed(Sampled), {"micro-batch size": ("FAULT", "is a sum")}),
        (summed(Regression, batch_norm=True), {"micro-batch size": ("FAULT", "Besides, the term 'mse' is a sum")}),
        (task_with(losses=with_gamma_noise), {"micro-batch size": ("unknown", "differs from call to call")}),
        (task_with(build_optimizer=of_the_head), {"gradients": ("FAULT", "have no optimizer: body.0.weight")}),
        (
            task_with(build_data=without_validation),
            {"overlap": ("unknown", "no validation set"), "evaluation": ("unknown", "no validation set")},
        ),
    ],
    ids=["stream", "summed stream", "sampler", "summed sampler", "two faults", "noise", "optimizer", "no validation"],
)
def test_probes_report_just_what_is_planted(subject, task, expected):
    found = {finding.topic: finding for finding in probes.probe(subject(task)) if finding.verdict != "ok"}
    assert found.keys() == expected.keys(), found
    for topic, (verdict, words) in expected.items():
        assert found[topic].verdict == verdict
        assert words in found[topic].text


def test_random_draws_have_constant_stand_ins():
    means = torch.arange(100.0)
    with WithoutChance():
        drawn, (dropped, mask) = torch.normal(means, 1.0), torch.native_dropout(means, 0.5, True)
    assert drawn.equal(means)
    assert dropped.equal(means)
    assert mask.all()


@dataclass
class SizedByData(Regression):
    def build_data(self):
        self.found_width = 8
        return super().build_data()

    def build_model(self):
        return Net(self.found_width)


@dataclass
class Counting(Regression):
    def __post_init__(self):
        self.calls = 0

    def losses(self, model, batch, progress):
        self.calls += 1
        return {"mse": (model(batch["x"]) - self.calls).square().mean()}


@dataclass
class CountingAndSaving(Counting):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize(
    ("task", "verdict", "words"),
    [
        (SizedByData, "ok", "build_model needs build_data first"),
        (CountingAndSaving, "ok", "reload to the same outputs"),
        (Counting, "unknown", "other outputs on each call"),
    ],
)
def test_export_is_judged_with_what_the_task_keeps(subject, task, verdict, words):
    [finding] = runs.uninterrupted(subject(task())).findings
    assert finding.verdict == verdict
    assert words in finding.text


def test_warning_of_a_run_is_a_fault(subject):
    def build_model(self):
        model = Net(dropout=0.1)
        model.body.requires_grad_(False).eval()
        return model

    def before_step(self, model, progress):
        model.body.requires_grad_(progress.step >= 2)

    trained = runs.second_half(subject(task_with(build_model=build_model, before_step=before_step)))
    assert {(finding.verdict, finding.topic) for finding in trained.hazards} == {("FAULT", "modes")}


def test_run_with_phases_is_tried_in_its_first(out):
    tried = _subject(f"{TASKS}:Regression --phases a steps=70,task.width=5 b steps=9".split(), out, is_strict=False)
    assert (tried.task.width, tried.real_steps, tried.config.phases) == (5, 70, {})


def test_resume_that_agrees_up_to_rounding_is_no_fault_without_determinism():
    whole, resumed = (runs.Trained([1.0], {"weight": np.array([value])}) for value in (1.0, 1.00001))
    finding = runs.judge_resume(whole, [], resumed, "put_ is random")
    assert finding == Finding("unknown", "resume", "put_ is random, so a resume agrees up to rounding only.")


@pytest.mark.parametrize(("best", "topics"), [("val/index", ["best model"]), ("val/mse", [])])
def test_best_metric_needs_a_direction(best, topics):
    findings = judge_settings(Measured(), configure(Measured(), eval={"best": best}))
    assert [finding.topic for finding in findings] == topics


def fail_as_the_folder_says(subject):
    raise {
        "hazard": Hazard("modes", "It is wrong.", "Fix it."),
        "refusal": UserError("It cannot run."),
        "within": NotDeterministicError("put_", "It is called by losses."),
        "outside": RuntimeError("put_ does not have a deterministic implementation"),
    }[subject.config.out.name]


def die_on_the_second_process(subject):
    if os.environ["RANK"] == "1":
        os._exit(1)
    time.sleep(600)


def test_each_way_that_a_trial_ends_is_a_finding(out):
    trials = Trials([f"{TASKS}:Regression"], out)
    names = ["hazard", "refusal", "within", "outside"]
    assert trials.together(*[(fail_as_the_folder_says, name) for name in names]) == [
        Finding("FAULT", "modes", "It is wrong.", "Fix it."),
        Finding("FAULT", "running", "the task is refused. It cannot run."),
        *[NotDeterministic("unknown", "running", "put_ has no deterministic form on this device")] * 2,
    ]
    assert "the process died" in trials.on_two_processes(die_on_the_second_process, "pair").text
