"""The manual stays true: its flags exist, its links lead somewhere, and its examples run."""

import inspect
import re
import runpy
import shlex
import subprocess
import sys

import pytest
from launching import ROOT, results, train

from accel_train import Config
from accel_train.commands.flags import parse_command
from accel_train.commands.new import new
from accel_train.commands.render import render
from accel_train.commands.replay import replay
from accel_train.commands.unknown_flags import positive_form
from accel_train.commands.view import view
from accel_train.config.conversion import flag_name, flag_types
from accel_train.recipes.scenes.poses import poses
from accel_train.workflows.phase_plan import plan_phases

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FLAGS_OF_OTHER_PROGRAMS = {
    *("--help", "--config", "--quiet", "--logdir", "--kills", "--rounds", "--gradient-noise", "--parts", "--turns"),
    *("--count", "--first-seed", "--lying"),
    *(flag_name(name) for command in (poses, render, replay, view) for name in inspect.signature(command).parameters),
}


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("name", ["flags", "reference", "refused"])
def test_written_page_is_up_to_date(name):
    assert (ROOT / "docs" / f"{name}.md").read_text() == runpy.run_path(ROOT / "docs" / f"make_{name}.py")["page"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_and_link_on_a_page_exists(page):
    text, known = page.read_text(), flag_types(Config).keys() | FLAGS_OF_OTHER_PROGRAMS
    flags = re.findall(r"(?<![\w-])--[a-z][a-z0-9.-]*[a-z0-9](?![\w*-]|\.[*a-z])", text)
    assert not [flag for flag in flags if not {flag, positive_form(flag)} & known and not flag.startswith("--task.")]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or f"# {anchor.replace('-', ' ')}" in linked.read_text().lower().replace(",", "").replace(
            "-", " "
        ), anchor


def test_every_training_command_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = [
        line
        for block in blocks("bash", [p for p in PAGES if p.stem != "tutorial"])
        for line in block.replace("\\\n", " ").splitlines()
    ]
    commands = [
        words[words.index("train.py") + 1 :]
        for words in (shlex.split(line, comments=True) for line in lines)
        if "train.py" in words
    ]
    assert len(commands) > 10
    for words in commands:
        if "--eval-only" not in words:  # that one reads its weights
            parse_command([word.replace("task.py", "tests/tasks.py:Regression") for word in words], "radiance")


@pytest.mark.parametrize("number", range(len(blocks("yaml"))))
def test_every_config_file_trains(out, tmp_path, number):
    (tmp_path / "c.yaml").write_text(blocks("yaml")[number])
    assert results(train("TwoTerms", out, f"--config {tmp_path}/c.yaml --steps 5"))["step"] == 5


@pytest.mark.parametrize("path", sorted(ROOT.glob("accel_train/recipes/*/*.yaml")), ids=lambda path: path.parent.name)
def test_config_file_of_a_recipe_is_valid(path):
    task, config = parse_command(["--config", str(path)], "radiance")
    assert type(task).__name__.lower() == path.parent.name
    assert len(plan_phases(task, config)) == len(config.phases)


def test_readmes_task_learns(out, tmp_path):
    (tmp_path / "readme_task.py").write_text(blocks("python", [ROOT / "README.md"])[0])
    assert results(train(f"{tmp_path}/readme_task.py", out))["val/mse"] < 0.02


def test_notebook_example_runs(tmp_path):
    new(tmp_path)
    [example] = blocks("python", [ROOT / "docs" / "examples.md"])
    subprocess.run([sys.executable, "-c", example], cwd=tmp_path, check=True)
    assert results(tmp_path / "runs" / "notebook")["step"] == 300
