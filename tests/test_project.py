"""The package as a user's own project sees it, and the worked examples of the docs."""

import importlib.metadata
import itertools
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
import torch
from launching import ROOT, Job, assert_close, launcher, results, train, weights
from loop_edits import EDITS, SOURCE, patched

from accel_train import UserError, import_extra
from accel_train.commands.new import new

EXAMPLES = ROOT / "docs" / "examples"


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_wheel_holds_every_module_and_writes_a_project_that_trains(tmp_path):
    source = tmp_path / "source"
    for name in ("accel_train", "launch_configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wanted = {str(path.relative_to(source)) for path in (source / "accel_train").rglob("*") if path.is_file()}
        assert wanted <= set(wheel.namelist())
        assert "accel_train/py.typed" in wanted
        wheel.extractall(tmp_path / "site")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    run(sys.executable, "-m", "accel_train", "new", "project", cwd=tmp_path, env=env)
    project = tmp_path / "project"
    assert (project / "loop.py").read_bytes() == (ROOT / "accel_train" / "loop.py").read_bytes()
    assert sorted(os.listdir(project / "launch_configs")) == sorted(os.listdir(ROOT / "launch_configs"))
    run(*launcher(None), "train.py", cwd=project, env=env)
    assert results(project / "runs" / "MyTask")["val/mse"] < 0.01
    run(*launcher(None), "-m", "accel_train", "task.py", "--out", "module", cwd=project, env=env)
    assert_close(project / "module", project / "runs" / "MyTask", tolerance=0)


def test_new_overwrites_nothing(tmp_path):
    (tmp_path / "task.py").write_text("mine")
    with pytest.raises(UserError, match=r"already has task.py"):
        new(tmp_path)
    assert os.listdir(tmp_path) == ["task.py"]
    assert (tmp_path / "task.py").read_text() == "mine"


def test_edit_to_the_copied_loop_takes_effect(tmp_path, out, other):
    new(project := tmp_path / "project")
    (project / "loop.py").write_text(patched(SOURCE, EDITS["Edit the gradients"]))
    Job("Regression", out, "--steps 5 --optim.name sgd --optim.lr 0.1", script=project / "train.py").succeed()
    moved = weights(out)["head.weight"] - weights(train("Regression", other, "--steps 1 --optim.lr 0"))["head.weight"]
    assert moved.abs().max() > 0.01
    assert moved.mean(1).abs().max() < 1e-6
    run(sys.executable, "-m", "accel_train", "--steps", "5", "--optim.name", "sgd", "--optim.lr", "0.1", cwd=project)
    moved = weights(project / "runs" / "MyTask")["2.weight"]
    moved -= weights(train(f"{project}/task.py", tmp_path / "start", "--steps 1 --optim.lr 0"))["2.weight"]
    assert moved.abs().max() > 1e-3
    assert moved.mean(1).abs().max() < 1e-6


def test_import_brings_no_recipe_and_no_extra():
    modules = run(sys.executable, "-c", "import sys, accel_train; print(*sys.modules)").split()
    assert not [
        m for m in modules if m.startswith(("accel_train.recipes", "transformers", "wandb", "s3fs", "matplotlib"))
    ]


def test_missing_extra_is_named_with_its_install_command():
    with pytest.raises(UserError, match=r'not_installed.*pip install "accel-train\[wandb\]"'):
        import_extra("not_installed", "wandb", "--track.to wandb")


def test_every_package_that_we_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *itertools.chain(*project["optional-dependencies"].values())]
    declared = {re.match(r"[\w-]+", requirement)[0].lower() for requirement in requirements}
    source = "".join(path.read_text() for path in (ROOT / "accel_train").rglob("*.py") if "template" not in path.parts)
    imported = {*re.findall(r"^ *(?:from (\w+)\S* import |import (\w+)\S*(?: as \w+)?$)", source, re.M)}
    names = {first or second for first, second in imported} | {*re.findall(r'import_extra\("(\w+)', source)}
    distributions = importlib.metadata.packages_distributions()
    for name in names - sys.stdlib_module_names - {"accel_train", "triton"}:  # torch for CUDA brings its own Triton
        own = distributions.get(name, [f"{name}-skinny"])  # MLflow's client is installed for another suite
        assert {distribution.lower().replace("_", "-") for distribution in own} & declared, name


def test_ported_script_gives_the_plain_scripts_weights(out, tmp_path):
    run(sys.executable, EXAMPLES / "plain_script.py", cwd=tmp_path)
    assert_close(train(f"{EXAMPLES}/ported.py", out), tmp_path, tolerance=1e-4)


def test_classifier_learns_the_rare_class_too(out):
    train(f"{EXAMPLES}/classifier.py", out)
    assert results(out)["test/accuracy"] > 0.9
    assert results(out)["test/worst_recall"] > 0.8


def test_gan_learns_and_its_resting_player_stands_still(out, other, tmp_path):
    assert results(train(f"{EXAMPLES}/gan.py", out))["val/radius_error"] < 0.3
    flags = "--ema-decay None --micro-batch-size 64"
    Job(f"{EXAMPLES}/gan.py", other, f"{flags} --steps 4", processes=2).succeed()
    before = weights(train(f"{EXAMPLES}/gan.py", tmp_path / "three", f"{flags} --steps 3"))
    for name, value in weights(other).items():
        assert torch.allclose(value, before[name], atol=1e-5) == name.startswith("critic"), name
