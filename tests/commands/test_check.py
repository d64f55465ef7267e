import re
import subprocess
import sys

import pytest
from launching import ROOT

from accel_train.commands.check import check

TOPICS = ["resume", "process count", "micro-batch size", "gradients", "learning", "evaluation", "overlap", "export"]


@pytest.mark.parametrize(
    ("task", "faults"),
    [
        ("HiddenCounter", {"resume": "task.calls"}),
        ("PrivateGenerator", {"resume": r"train set.generator \(a private generator\)", "process count": "another"}),
        ("Unseeded", {"resume": "without a seed", "process count": "another"}),
        ("NoCounts", {"micro-batch size": "masked mean.*def counts"}),
        ("WrongCounts", {"micro-batch size": "exactly the number"}),
        ("Summed", {"micro-batch size": "is a sum"}),
        ("BatchNorm", {"micro-batch size": r"batch norm \(body.1\)", "process count": "Batch norm"}),
        ("LooksAtRank", {"process count": "rank"}),
        ("IdleLayer", {"gradients": "spare.bias, spare.weight"}),
        ("Diverges", {"learning": "Lower --optim.lr"}),
        ("NoisyValidation", {"evaluation": "val/mse"}),
        ("CopiedSamples", {"overlap": "3 of 37"}),
        ("OverlappingSubsets", {"overlap": "shares samples"}),
        ("UnsavedProjection", {"export": "model.projection"}),
        ("Raises", {"running": "KeyError: 'missing'"}),
    ],
)
def test_planted_fault_is_found_and_nothing_else(task, faults):
    found = {f.topic: f"{f.text} {f.fix}" for f in check([f"{ROOT}/tests/planted.py:{task}"]) if f.verdict == "FAULT"}
    assert found.keys() == faults.keys(), found
    for topic, words in faults.items():
        assert re.search(words, found[topic]), found[topic]


@pytest.mark.parametrize(
    "task",
    [
        "tests/planted.py:SoundDiffusion",
        "tests/tasks.py:Masked",
        "tests/tasks.py:Growing --task.dropout 0.2 --task.noise 0.1",
        "docs/examples/gan.py",
        "docs/examples/classifier.py",
        "text --task.layers 1 --task.width 32 --task.context 64",
        "radiance --task.downscale 3",
    ],
)
def test_sound_task_raises_no_alarm(task, monkeypatch):
    monkeypatch.chdir(ROOT)
    findings = list(check(task.split()))
    assert [(finding.topic, finding.verdict) for finding in findings] == [(topic, "ok") for topic in TOPICS], findings


def test_command_exits_with_1_on_a_fault_and_gives_the_fix(tmp_path):
    command = [sys.executable, "-m", "accel_train", "check", f"{ROOT}/tests/planted.py:Summed"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1
    assert "Fix: Take the mean." in done.stdout
    assert "1 fault found" in done.stdout
    assert not list(tmp_path.iterdir())
