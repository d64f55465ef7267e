"""The `accel-train` command finds its tools, and ends each failure with one message."""

from dataclasses import dataclass

import pytest
from launching import train
from tasks import Regression

from accel_train import command
from accel_train.commands import TOOLS, main


@pytest.fixture
def accel_train(monkeypatch, capsys):
    """Gives the exit status, and all that was printed."""

    def call(words):
        monkeypatch.setattr("sys.argv", ["accel-train", *words.split()])
        capsys.readouterr()
        status = 0
        try:
            main()
        except SystemExit as leaving:
            status = leaving.code
        return status, "".join(capsys.readouterr())

    return call


def test_help_lists_the_tools_and_then_the_flags(accel_train):
    status, said = accel_train("--help")
    tools, flags = said.split("Or train:")
    assert status == 0
    assert [line.split()[1] for line in tools.splitlines()] == list(TOOLS)
    assert "--batch-size" in flags


@pytest.mark.parametrize("tool", ["new", "check", "replay", "report", "view", "render"])
def test_tool_has_its_own_help(accel_train, tool):
    status, said = accel_train(f"{tool} --help")
    assert status == 0
    assert f"accel-train {tool} [" in said


def test_misspelt_tool_is_named(accel_train):
    status, said = accel_train("reprot runs/a")
    assert status == 1
    assert "Did you mean report" in said


def test_report_leaves_out_a_damaged_run_unless_it_is_named(accel_train, out, other, tmp_path):
    train("Regression", out, "--steps 1")
    (train("Regression", other, "--steps 1") / "results.json").write_text("{")
    status, said = accel_train(f"report {tmp_path} --out {tmp_path}/both.csv")
    assert status == 0
    assert "other is left out: metrics.jsonl or results.json in other is not as the run wrote it" in said
    status, said = accel_train(f"report {out} {other} --out {tmp_path}/named.csv")
    assert status == 1
    assert "is not as the run wrote it" in said


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, "Stopped by Ctrl-C"),
        (RuntimeError("[gloo] Timed out waiting 1000ms for recv operation"), 1, "--distributed.timeout-minutes"),
    ],
)
def test_failure_ends_with_its_status_and_no_traceback(capsys, error, status, message):
    with pytest.raises(SystemExit) as leaving, command(Regression, []):
        raise error
    said = capsys.readouterr().err
    assert leaving.value.code == status
    assert message in said
    assert "Traceback" not in said


@dataclass(frozen=True)
class Layer:
    width: int
    dropout: float = 0.0


@dataclass
class Layered(Regression):
    layers: tuple[Layer, ...] = (Layer(8), Layer(4, 0.5))

    def default_settings(self):
        return {"loss_schedules": {"mse": "cosine,final=0.5"}}


def test_help_shows_of_a_dataclass_what_is_not_its_default(capsys):
    with pytest.raises(SystemExit), command(Layered, ["--help", "all"]):
        pass
    said = " ".join("".join(capsys.readouterr()).split())
    assert "[mse name=cosine,final=0.5]" in said
    assert "[width=8 width=4,dropout=0.5]" in said
