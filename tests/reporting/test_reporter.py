import csv
import html.parser
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import PIL.Image
import pytest
import torch
from launching import ROOT, Job, board_events, curve, fit, results, train, words
from tasks import Regression

from accel_train import Data, Figure, Image, Mesh, Text, UserError, Video
from accel_train.commands import report
from accel_train.reporting.tracker_adapters import Wandb

HOSTILE = "<script>document.title='ran'</script>"


@dataclass
class Artist(Regression):
    def build_data(self):
        data = super().build_data()
        return Data(data.train, {"=cmd()": data.val})

    def metrics(self, model, batch):
        return {f"@{HOSTILE}": batch["index"]}

    def visualize(self, model, batch):
        from matplotlib.figure import Figure as Plot

        plot = Plot(figsize=(2, 1))
        plot.subplots().plot([1, 2])
        return {
            "grid": Image(torch.full((len(batch["x"]), 3, 5, 7), 0.2)),
            "video": Video(torch.linspace(0, 1, 3).view(3, 1, 1, 1).expand(3, 3, 4, 4)),
            "plot": Figure(plot),
            "mesh": Mesh(torch.eye(3), torch.tensor([[0, 1, 2]]), torch.eye(3)),
            "../../words": Text(HOSTILE),
        }


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    media = {"val_every": 4, "train_every": 3, "samples": 2, "fps": 5}
    return fit(Artist(), tmp_path_factory.mktemp("drawn"), steps=8, media=media, note=HOSTILE, log={"every": 2})


def test_interval_means_cover_every_step(out, other):
    each = list(curve(train("TwoTerms", out, "--steps 7 --log.every 1"), "train/size").values())
    means = curve(train("TwoTerms", other, "--steps 7 --log.every 4"), "train/size")
    assert means == pytest.approx({4: np.mean(each[:4]), 7: np.mean(each[4:])})
    record = json.loads((other / "metrics.jsonl").read_text().splitlines()[0])
    assert record["train/loss"] == pytest.approx(record["train/mse"] + record["train/size"])
    assert record["perf/samples_per_second"] == pytest.approx(4 * 32 / record["perf/seconds"])
    assert record["perf/seconds_left"] == pytest.approx(record["perf/seconds"] * 3 / 4)
    assert 0 < record["perf/data_wait_share"] < 1
    assert record["perf/peak_memory_gb"] > 0.05


def test_tensorboard_reads_scalars_and_each_kind_of_media(drawn):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(drawn / "tensorboard")).Reload()
    assert {event.step: event.value for event in board.Scalars("train/loss")} == pytest.approx(
        curve(drawn, "train/loss")
    )
    assert [event.step for event in board.Images("train/grid")] == [3, 6, 8]
    assert [event.step for event in board.Images("val/=cmd()/plot")] == [4, 8]
    assert board.Images("train/video")[0].encoded_image_string.startswith(b"GIF")
    assert {"train/mesh_VERTEX", "train/../../words/text_summary"} <= {tag for tag, _ in board_events(drawn)}


def test_media_files_hold_what_was_drawn_and_stay_in_their_folder(drawn):
    grid = np.array(PIL.Image.open(drawn / "media/train/grid/step-00000003.png"))
    assert grid.shape == (5, 14, 3)
    assert (grid == 51).all()
    video = PIL.Image.open(drawn / "media/train/video/step-00000003.gif")
    assert (video.n_frames, video.info["duration"]) == (3, 200)
    header, body = (drawn / "media/train/mesh/step-00000003.ply").read_bytes().split(b"end_header\n")
    assert b"element vertex 3" in header
    assert len(body) == 3 * 15 + 13
    assert all(path.is_relative_to(drawn / "media") for path in drawn.parent.rglob("words/*.txt"))


def test_users_text_stays_text_in_the_spreadsheet_and_the_page(drawn, with_charts):
    report.main([str(drawn)])
    header, row = csv.reader((drawn / "results.csv").open())
    assert header[2].startswith("'@")
    assert row == ["val/=cmd()", "8", "18.0"]
    tags = []

    class Tags(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert dict(attributes).get("src", "data:").startswith("data:")
            assert "href" not in dict(attributes)

    Tags().feed((drawn / "report.html").read_text())
    assert "script" not in tags
    assert tags.count("img") == 6
    assert tags.count("svg") > 5


def test_report_opens_in_a_browser(drawn, tmp_path, with_charts):
    report.main([str(drawn)])
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    options = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    options += " --disable-component-update --dump-dom"
    if os.geteuid() == 0:
        options += " --no-sandbox"
    command = [browser, *options.split(), f"--user-data-dir={tmp_path}", (drawn / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert f"<title>{drawn.name}</title>" in page
    assert "<svg" in page
    assert "&lt;script&gt;" in page


def test_report_compares_finished_and_unfinished_runs(out, other, tmp_path):
    train("Regression", out, "--steps 20"), train("Regression", other, "--steps 20 --optim.lr 0.02", stop_at=15)
    report.main([str(out), str(other), "--out", str(tmp_path / "both.html")])
    page = (tmp_path / "both.html").read_text()
    assert f"{results(out)['val/mse']:.5g}" in page
    assert "it is not finished" in page
    assert "optim.lr" in page.split("Settings that differ")[1].split("Curves")[0]
    with pytest.raises(UserError, match="not a run folder"):
        report.main([str(out / "logs")])


def test_launch_is_recorded_with_a_log_and_a_trace_per_process(out):
    Job("Regression", out, "--steps 9 --note first-try --profile --log.level warning", processes=2).succeed()
    [launch] = json.loads((out / "run.json").read_text())["launches"]
    assert launch["versions"]["torch"] == torch.__version__
    assert launch["note"] == "first-try"
    assert "--steps 9" in launch["command"]
    assert launch["processes"] == 2
    if (ROOT / ".git").exists():
        assert (
            launch["git"]["commit"]
            == subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
        )
    for rank in (0, 1):
        assert " INFO step 9 " in (out / "logs" / f"process-{rank}.log").read_text()
        names = [
            event.get("name") for event in json.loads((out / "logs" / f"trace-{rank}.json").read_text())["traceEvents"]
        ]
        assert [names.count(name) for name in ("forward", "backward", "optimizer")] == [5, 5, 5]


def test_terminal_gets_a_bar_and_a_file_plain_lines(out, other, capsys):
    reader, terminal = pty.openpty()
    command = [sys.executable, ROOT / "train.py", *words("Regression", out, "--steps 20")]
    subprocess.run(["bash", "-c", 'stty cols 100 rows 30 <&1; "$@"', "-", *command], stdout=terminal, check=True)
    shown = os.read(reader, 2**16).decode()
    assert "100%|" in shown
    assert "steps/s" in shown
    assert " left" in shown
    train("Regression", other, "--steps 20")
    plain = capsys.readouterr().out
    assert "\r" not in plain
    assert "step 20/20" in plain
    assert str(other / "model.safetensors") in plain


def test_wandb_is_one_run_across_restarts_with_media_and_artifacts(out, tmp_path):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {f"WANDB_{kind}_DIR": tmp_path / kind for kind in ("DATA", "CACHE", "CONFIG")}
    flags = (
        "--steps 20 --track.to wandb --track.project p --track.entity e --track.name n --eval.best mse --log.every 5"
    )
    Job("Measured", out, flags, via=[sys.executable], env=env | {"FAULT": "step 2 raise"}).fail()
    Job(
        "Measured", out, f"{flags} --track.artifacts all", via=[sys.executable], env=env | {"FAULT": "step 9 SIGTERM"}
    ).fail()
    output = (
        Job("Measured", out, f"{flags} --workers 1 --track.artifacts final", via=[sys.executable], env=env)
        .succeed()
        .output
    )
    assert "tracker wandb failed" not in output

    records = [
        Record.FromString(data)
        for file in sorted(out.glob("logs/wandb/offline-*/*.wandb"))
        for data in leveldb_log(file)
    ]
    runs = [record.run for record in records if record.HasField("run")]
    run_id = json.loads((out / "run.json").read_text())["run_id"]
    assert len(runs) >= 2
    assert {(r.run_id, r.project, r.entity, r.display_name) for r in runs} == {(run_id, "p", "e", "n")}
    rows = [
        {item.key or "/".join(item.nested_key): item.value_json for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    assert {int(row["step"]): float(row["train/loss"]) for row in rows if "train/loss" in row} == curve(
        out, "train/loss"
    )
    assert any(key.startswith("val/prediction") and row["step"] == "20" for row in rows for key in row)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0, 0]
    names = [record.artifact.name for record in records if record.HasField("artifact")]
    assert sorted(names) == [f"{run_id}-{kind}" for kind in ("best", "checkpoint", "model")]


def leveldb_log(path):
    """The records of a .wandb file: blocks of 32 KiB, with a header of 7 bytes for the file and for each piece."""
    data, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record, position = record + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):
            yield record
            record = b""


def test_two_open_runs_have_a_wandb_run_each(tmp_path):
    pytest.importorskip("wandb")
    script = (
        "from launching import steps\n"
        f"runs = [steps('Regression', '{tmp_path}/' + name, '--steps 3 --track.to wandb') for name in 'ab']\n"
        "list(zip(*runs, strict=True))"
    )
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("DATA", "CACHE", "CONFIG")}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", env=os.environ | env, check=True)
    assert [len(list(tmp_path.glob(f"{name}/logs/wandb/offline-*/*.wandb"))) for name in "ab"] == [1, 1]


def test_progress_line_shows_each_term(out, capsys):
    train("TwoTerms", out, "--steps 4 --loss-weights size 0")
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step 4/4") and "size" in line]
    assert f"size {curve(out, 'train/size')[4]:.4g}" in line
    assert "mse" in line


@pytest.mark.parametrize("failing", ["__init__", "add", "finish"])
def test_failing_tracker_never_ends_a_run(out, monkeypatch, capsys, failing):
    pytest.importorskip("wandb")
    for method in ("__init__", "add", "finish"):
        monkeypatch.setattr(Wandb, method, lambda *_, method=method: 1 / (method != failing) and None)
    train("Regression", out, "--steps 20 --log.every 1 --track.to wandb --track.artifacts none")
    assert results(out)["step"] == 20
    assert 1 <= capsys.readouterr().err.count("ZeroDivisionError") <= 5


def test_report_has_pictures_before_curves_and_no_chart_of_a_point_or_a_constant(out, with_charts):
    page = (train("Measured", out, "--steps 30") / "report.html").read_text()
    charts = re.findall(r'<svg [^>]*aria-label="([^"]*)"', page)
    assert "train/loss = train/mse" in charts
    assert not {"val/mse", "train/lr", "train/skipped_steps"} & set(charts)
    assert page.index("<table") < page.index("<img") < page.index("<svg")
