"""A recipe never reads what a run wrote as its data."""

import json

import pytest
from launching import train
from test_multiview import write_room

from accel_train.recipes.data_folders import FOLDERS_OF_A_RUN, search
from accel_train.recipes.motion.animate import animate
from accel_train.recipes.motion.bvh import write_bvh
from accel_train.recipes.motion.clips import read_folder
from accel_train.recipes.motion.walks import made_up_walks
from accel_train.recipes.multiview.recordings import read_recordings
from accel_train.recipes.multiview.rooms import made_up_room
from accel_train.storage import layout

RECORD = json.dumps({"run_id": "a", "format_version": 1})


@pytest.mark.parametrize("inner", [".", "runs/motion"])
def test_motion_keeps_its_clips_whatever_runs_write_among_them(tmp_path, inner):
    data, names = tmp_path / "clips", ["a", "b", "more/c"]
    (data / "more").mkdir(parents=True)
    for name, walk in zip(names, made_up_walks(3, 45).values(), strict=True):
        write_bvh(data / f"{name}.bvh", walk)
    (tmp_path / "short.yaml").write_text("phases: {clean: {steps: 1}, noisy: {steps: 1}}")
    flags, out = f"--task.data {data} --config {tmp_path}/short.yaml --media.samples 0 --task.width 8", data / inner
    for more in ("", "--fresh", "--eval-only"):
        train("motion", out, f"{flags} {more}")
    animate(out, out / "example-recording.csv")
    with_clips = {path.relative_to(out).parts[0] for path in out.rglob("*.bvh")}
    assert {"predictions", "phases", "set-aside", "eval", "example-recording.bvh"} <= with_clips
    assert list(read_folder(data, "--task.data")) == names


def test_multiview_passes_over_run_folders_and_not_those_of_other_tools(tmp_path):
    for name, record in {"ours": RECORD, "theirs": '{"run_id": 7}', "broken": "{"}.items():
        write_room(tmp_path / name / "room", made_up_room(0, (96, 72)), 3)
        (tmp_path / name / "run.json").write_text(record)
    assert list(read_recordings(tmp_path, (32, 24))) == ["broken/room", "theirs/room"]


@pytest.mark.parametrize("record", ["run.json", "set-aside/run/run.json"])
def test_what_was_set_aside_is_no_data_and_the_users_eval_folder_is(tmp_path, record):
    for name in ("set-aside/after-step-3/predictions/a.bvh", "eval/b.bvh", record):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(RECORD)
    assert [path.name for path in search(tmp_path) if path.suffix == ".bvh"] == ["b.bvh"]


def test_every_folder_of_the_layout_is_known():
    assert {name for name in layout.OWN_NAMES if "." not in name} <= set(FOLDERS_OF_A_RUN)
