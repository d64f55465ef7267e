"""What exporters put into BVH files, and recordings of the sensors."""

import dataclasses

import pytest
import torch

from accel_train import UserError
from accel_train.recipes.motion import clips, measures
from accel_train.recipes.motion.bvh import read_bvh, write_bvh
from accel_train.recipes.motion.irregularities import calibration_frames, mention_sliding_joints
from accel_train.recipes.motion.prediction import smoothed
from accel_train.recipes.motion.recording_files import read_recording, write_recording
from accel_train.recipes.motion.sensors import Sensors, simulate
from accel_train.recipes.motion.skeleton import find_sensor_joints, find_skeleton
from accel_train.recipes.motion.walks import made_up_walks

WALK = made_up_walks(4, 60)["walk-3"]


def skeleton_of(animation):
    return find_skeleton([animation], find_sensor_joints(animation.names, {}, None), None)


@pytest.mark.parametrize("held", [0, 1, 3])
def test_calibration_frames_are_found(held):
    rotations, translations = WALK.rotations.clone(), WALK.translations.clone()
    rotations[:held], translations[:held, 0] = torch.eye(3), 0
    assert calibration_frames(dataclasses.replace(WALK, rotations=rotations, translations=translations)) == held


def test_joint_that_slides_is_mentioned(caplog):
    translations = WALK.translations.clone()
    translations[:5, WALK.names.index("Neck"), 1] += 0.08
    mention_sliding_joints({"rigid": WALK}, skeleton_of(WALK))
    assert not caplog.text
    mention_sliding_joints({"loose": dataclasses.replace(WALK, translations=translations)}, skeleton_of(WALK))
    assert "(Neck), by up to 8 cm in loose" in caplog.text


def test_end_sites_survive_the_export_and_names_may_repeat(tmp_path):
    names = ["Bone" if name in ("LeftArm", "RightArm") else name for name in WALK.names]
    walk = dataclasses.replace(WALK, names=names, end_sites=[(3, [0, 0.125, 0])])
    write_bvh(tmp_path / "a.bvh", clips.to_animation(clips.to_clip(walk, skeleton_of(walk)), skeleton_of(walk)))
    write_bvh(tmp_path / "plain.bvh", WALK)
    again = read_bvh(tmp_path / "a.bvh")
    assert again.end_sites[0] == (3, [0, 0.125, 0])
    torch.testing.assert_close(again.in_world()[0], read_bvh(tmp_path / "plain.bvh").in_world()[0], atol=1e-3, rtol=0)


def test_metrics_do_not_depend_on_fingers():
    with_fingers = dataclasses.replace(
        WALK,
        names=[*WALK.names, *(f"Finger{n}" for n in range(20))],
        parents=[*WALK.parents, *[WALK.names.index("LeftHand")] * 20],
        translations=torch.cat([WALK.translations, torch.full((60, 20, 3), 0.05)], dim=1),
        rotations=torch.cat([WALK.rotations, torch.eye(3).expand(60, 20, 3, 3)], dim=1),
    )
    scores = []
    for animation in (WALK, with_fingers):
        truth = clips.to_clip(animation, skeleton := skeleton_of(animation))
        late = clips.Clip(truth.rotations.roll(3, 0), truth.root)
        scores.append(measures.errors(late, truth, skeleton) | measures.plausibility(truth, skeleton))
    torch.testing.assert_close(*scores, rtol=1e-3, atol=1e-3)


def test_smoothing_keeps_a_parabola_to_its_ends_and_takes_out_noise():
    times = torch.linspace(0, 1, 90)[:, None]
    torch.testing.assert_close(smoothed(3 * times**2 - times, frames=2), 3 * times**2 - times)
    assert smoothed(torch.tensor([1.0, -1] * 45), frames=2)[10:-10].abs().max() < 0.05


@pytest.fixture
def recording(tmp_path):
    skeleton = skeleton_of(WALK)
    measured = simulate(clips.to_clip(WALK, skeleton), skeleton, Sensors(), False)
    write_recording(tmp_path / "a.csv", measured)
    return tmp_path / "a.csv", skeleton, measured


@pytest.mark.parametrize(
    "edit",
    [
        str.encode,
        lambda text: text.replace(",", ";").replace(".", ",").replace("recording;", "recording,").encode("utf-8-sig"),
        lambda text: text.partition("\n")[2].upper().replace(",", "\t").replace("\n", "\r\n\r\n").encode(),
    ],
)
def test_recording_as_spreadsheets_save_it(recording, edit):
    path, skeleton, measured = recording
    path.write_bytes(edit(path.read_text()))
    found = read_recording(path, skeleton, Sensors())
    for name in ("orientations", "accelerations", "distances"):
        torch.testing.assert_close(getattr(found, name), getattr(measured, name), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {"accelerations": m.accelerations + torch.tensor([0, 9.81, 0])}, "hold gravity"),
        (lambda m: {"distances": 100 * m.distances}, "Give them in metres"),
        (lambda m: {"distances": m.distances * torch.nan}, "for over a second"),
    ],
)
def test_recording_in_other_units_or_with_gaps_is_refused(recording, change, message):
    path, skeleton, measured = recording
    write_recording(path, dataclasses.replace(measured, **change(measured)))
    with pytest.raises(UserError, match=message):
        read_recording(path, skeleton, Sensors())
