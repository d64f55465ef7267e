"""What exporters put into BVH files, and recordings of the sensors."""

import dataclasses

import numpy as np
import pytest
import torch
from launching import train
from raw_imus import ideal_and_raw, with_poses

from accel_train import UserError, load_model
from accel_train.recipes.motion import animate, clips, measures
from accel_train.recipes.motion.bvh import read_bvh, write_bvh
from accel_train.recipes.motion.calibration import calibrate, holds_gravity
from accel_train.recipes.motion.irregularities import calibration_frames, mention_sliding_joints, without_calibration
from accel_train.recipes.motion.prediction import smoothed
from accel_train.recipes.motion.recording_files import read_recording, write_recording
from accel_train.recipes.motion.rest_poses import in_one_rest_pose
from accel_train.recipes.motion.sensors import Sensors, simulate
from accel_train.recipes.motion.skeleton import find_sensor_joints, find_skeleton
from accel_train.recipes.motion.walks import made_up_walks
from accel_train.recipes.rotations import degrees_between, from_axis_angle, to_6d

WALK = made_up_walks(4, 60)["walk-3"]


def skeleton_of(animation):
    return find_skeleton([animation], find_sensor_joints(animation.names, {}, None), None)


@pytest.mark.parametrize("held", [0, 1, 3])
def test_calibration_frames_are_found_and_left_out(held, caplog):
    rotations, translations = WALK.rotations.clone(), WALK.translations.clone()
    rotations[:held], translations[:held, 0] = torch.eye(3), 0
    animation = dataclasses.replace(WALK, rotations=rotations, translations=translations)
    assert calibration_frames(animation) == held
    with caplog.at_level("INFO", "accel_train"):
        assert without_calibration({"walk": animation}, True)["walk"].rotations.equal(WALK.rotations[held:])
    assert ("such as walk, start with a calibration frame" in caplog.text) == bool(held)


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
    assert smoothed(times.sin(), frames=0).equal(times.sin())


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
        lambda text: text.replace("-", "\N{MINUS SIGN}").encode(),
        lambda text: text.replace("\n0.1,", "\n#NOTE: a turn\n0.1,").replace("pelvis\n", "pelvis,notes\n").encode(),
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
        (lambda m: {"distances": 100 * m.distances}, "Give the distances in metres"),
        (lambda m: {"distances": m.distances * torch.nan}, "for over a second"),
    ],
)
def test_recording_in_other_units_or_with_gaps_is_refused(recording, change, message):
    path, skeleton, measured = recording
    write_recording(path, dataclasses.replace(measured, **change(measured)))
    with pytest.raises(UserError, match=message):
        read_recording(path, skeleton, Sensors())


@pytest.mark.parametrize(
    ("column", "marks"),
    [(1, ["0"] * 4), (1, ["-999"] * 4), (25, ["-9999"] * 3), (45, ["-1"]), (45, ["65535"]), (45, ["N/A"])],
)
def test_loggers_mark_for_a_failed_reading_counts_as_an_empty_cell(recording, column, marks):
    path, skeleton, _ = recording
    rows, found = [line.split(",") for line in path.read_text().splitlines()], []
    for cells in (marks, [""] * len(marks)):
        rows[20][column : column + len(cells)] = cells
        path.write_text("\n".join(map(",".join, rows)))
        found.append(vars(read_recording(path, skeleton, Sensors())))
    torch.testing.assert_close(*found)


def with_rows(path, edit):
    """`edit` changes the cells of the lines in place. The first line is a comment, and the second the header."""
    rows = [line.split(",") for line in path.read_text().splitlines()]
    edit(rows)
    (edited := path.with_name("edited.csv")).write_text("\n".join(map(",".join, rows)))
    return edited


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        (slice(30, 31), [], "Line 21 of .* has 57 cells, and the header has 58"),
        (slice(50, 51), [], "Line 21 of .* has 57 cells"),
        (slice(30, 31), ["1", "5"], "Line 21 of .* has 59 cells"),
        (slice(0, 1), ["#N/A"], "Line 21 of .* has no time"),
        (slice(0, 1), ["#REF!"], "Line 21 of .* has '#REF!' as its time"),
        (slice(0, 1), ["0.1"], "does not rise at line 21"),
        (slice(26, 27), ['"1,234.5"'], "Line 21 of .* has '1,234.5' as its left_forearm_ay"),
        (slice(57, 58), ['"0.6'], "from line 21 on .*quotation marks"),
    ],
)
def test_damaged_row_of_a_recording_is_refused_with_its_line(recording, columns, cells, message):
    path, skeleton, _ = recording
    with pytest.raises(UserError, match=message):
        read_recording(with_rows(path, lambda rows: rows[20].__setitem__(columns, cells)), skeleton, Sensors())


def test_quotation_mark_in_a_note_does_not_end_the_recording(recording):
    path, skeleton, _ = recording
    edited = with_rows(path, lambda rows: (rows[1].append("notes"), rows[20].append('"turns left')))
    with pytest.raises(UserError, match="from line 21 on"):
        read_recording(edited, skeleton, Sensors())


def test_row_may_end_before_its_distances_and_a_last_one_that_is_cut_off_is_left_out(recording):
    def edit(rows):
        del rows[20][43:]
        rows[-1][30:] = ["-1"]

    path, skeleton, measured = recording
    found, distances = read_recording(with_rows(path, edit), skeleton, Sensors()), measured.distances[:-1].clone()
    distances[18] = distances[17]
    torch.testing.assert_close(found.accelerations, measured.accelerations[:-1], atol=2e-3, rtol=0)
    torch.testing.assert_close(found.distances, distances)


@pytest.mark.parametrize(("lines", "message"), [(0, "is empty"), (1, "is empty"), (2, "under two rows")])
def test_recording_without_readings_is_refused_as_such(recording, lines, message):
    path, skeleton, _ = recording
    path.write_text("\n".join(path.read_text().splitlines()[:lines]))
    with pytest.raises(UserError, match=message):
        read_recording(path, skeleton, Sensors())


def test_rates_and_widths_that_no_recording_has_are_refused(tmp_path):
    write_bvh(tmp_path / "a.bvh", dataclasses.replace(WALK, frame_seconds=33.3))
    with pytest.raises(UserError, match=r"Frame Time is 33\.3"):
        read_bvh(tmp_path / "a.bvh")
    (tmp_path / "a.csv").write_text(",".join(map(str, range(5000))))
    with pytest.raises(UserError, match="5,000 columns"):
        read_recording(tmp_path / "a.csv", skeleton_of(WALK), Sensors())


def test_calibration_pose_that_a_filter_has_smeared_is_left_out():
    rotations, translations = WALK.rotations[:1].repeat(60, 1, 1, 1), WALK.translations[:1].repeat(60, 1, 1)
    translations[:, 0, 0] += 0.003 * torch.arange(60)
    translations[:4, 0, 1] += torch.tensor([0.5, 0.3, 0.15, 0.05])
    assert calibration_frames(dataclasses.replace(WALK, rotations=rotations, translations=translations)) == 4


def test_clip_with_another_rest_pose_and_up_gets_the_same_joints():
    torch.manual_seed(0)
    z_up = from_axis_angle(torch.tensor([torch.pi / 2, 0, 0]))
    axes = torch.cat([z_up[None], from_axis_angle(torch.randn(len(WALK.names) - 1, 3))])
    above = torch.stack([axes[max(parent, 0)] for parent in WALK.parents])
    translations = (above @ WALK.translations[..., None])[..., 0]
    other = dataclasses.replace(WALK, rotations=above @ WALK.rotations @ axes.mT, translations=translations)
    skeleton = skeleton_of(WALK)
    found = in_one_rest_pose({"same": WALK, "other": other}, [WALK], skeleton.sensors)
    assert found["same"] is WALK
    clip = clips.to_clip(found["other"], skeleton)
    torch.testing.assert_close(
        skeleton.positions(clip.rotations) + clip.root[:, None], WALK.in_world()[0], atol=1e-3, rtol=0
    )


def test_helper_joints_and_a_clip_that_lies_down_leave_the_body_as_it_is():
    knee = WALK.names.index("LeftLeg")
    translations = torch.cat([WALK.translations[:, : knee + 1], WALK.translations[:, knee:]], dim=1)
    translations[:, knee : knee + 2] /= 2
    with_roll = dataclasses.replace(
        WALK,
        names=[*WALK.names[:knee], "LeftUpLegRoll", *WALK.names[knee:]],
        parents=[*WALK.parents[: knee + 1], knee, *(p + (p >= knee) for p in WALK.parents[knee + 1 :])],
        translations=translations,
        rotations=torch.cat([WALK.rotations[:, :knee], torch.eye(3).expand(60, 1, 3, 3), WALK.rotations[:, knee:]], 1),
    )
    lying = dataclasses.replace(with_roll, rotations=with_roll.rotations.clone())
    lying.rotations[:, 0] = from_axis_angle(torch.tensor([torch.pi / 2, 0, 0]))
    skeleton = find_skeleton([lying, with_roll, with_roll], find_sensor_joints(with_roll.names, {}, None), None)
    assert skeleton.up == [0, 1, 0]
    assert skeleton.meters_per_unit == 1
    assert [skeleton.names[joint] for joint in skeleton.limbs[2]] == ["LeftUpLeg", "LeftFoot"]
    assert len(skeleton.body) == len(WALK.names)


@pytest.fixture(params=[0, 1])
def raw(request):
    torch.manual_seed(0)
    skeleton, chance = skeleton_of(WALK), np.random.default_rng(request.param)
    clip = clips.to_clip(WALK, skeleton)
    mean_pose = to_6d(clip.rotations[:, :1].mT @ clip.rotations).mean(0)
    whole = with_poses(clip, skeleton, mean_pose, chance)
    return *ideal_and_raw(whole, skeleton, Sensors(orientation_bias=0), chance), skeleton, mean_pose


@pytest.mark.parametrize("unit", [1, 9.81])
def test_raw_imus_are_calibrated_to_the_ideal_ones_but_for_a_heading(raw, unit):
    ideal, given, skeleton, mean_pose = raw
    given = dataclasses.replace(given, accelerations=given.accelerations / unit)
    assert holds_gravity(given, skeleton)
    assert not holds_gravity(ideal, skeleton)
    found = calibrate(given, skeleton, mean_pose, "a.csv")
    heading = (ideal.orientations @ found.orientations.mT).mean((0, 1))
    assert heading[1, 1] > 0.999
    assert degrees_between(heading @ found.orientations, ideal.orientations).mean() < 1
    assert (found.accelerations @ heading.T - ideal.accelerations).norm(dim=2).mean() < 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {key: value[100:] for key, value in vars(m).items() if key != "dropped"}, "1 still stretches"),
        (lambda m: {key: value[:20] for key, value in vars(m).items() if key != "dropped"}, "0 still stretches"),
        (lambda m: {"orientations": torch.eye(3).roll(1, 0) @ m.orientations}, "Is z up"),
        (lambda m: {"accelerations": -m.accelerations}, r"do not point along \+z"),
        (lambda m: {"accelerations": 3.28 * m.accelerations}, "about 32"),
        (lambda m: {"orientations": m.orientations[:1].expand_as(m.orientations)}, "left_forearm tilts by 0°"),
        (
            lambda m: {key: value[:150].flip(0) for key, value in vars(m).items() if key != "dropped"},
            "arms hanging\\. Begin",
        ),
    ],
)
def test_raw_imus_that_make_no_sense_are_refused_with_the_cause(raw, change, message):
    _, given, skeleton, mean_pose = raw
    with pytest.raises(UserError, match=message):
        calibrate(dataclasses.replace(given, **change(given)), skeleton, mean_pose, "a.csv")


def with_joint_above(animation, name, added):
    """The same motion, with one more joint in the place of that one's parent. Below no parent, it is a resting root."""
    joint = animation.names.index(name)
    parents = [parent + (parent >= joint) for parent in animation.parents]
    translations, rotations = animation.translations, animation.rotations
    return dataclasses.replace(
        animation,
        names=[*animation.names[:joint], added, *animation.names[joint:]],
        parents=[*parents[: joint + 1], joint, *parents[joint + 1 :]],
        translations=torch.cat([translations[:, :joint], torch.zeros(60, 1, 3), translations[:, joint:]], dim=1),
        rotations=torch.cat([rotations[:, :joint], torch.eye(3).expand(60, 1, 3, 3), rotations[:, joint:]], dim=1),
    )


def test_sensor_sits_at_the_wrist_beyond_a_twist_joint():
    skeleton = skeleton_of(with_joint_above(WALK, "LeftHand", "LeftArmTwist"))
    assert skeleton.names[skeleton.sensor_places[0]] == "LeftHand"


def test_skeleton_that_was_stored_without_limbs_has_its_sensors_at_the_same_joints():
    older = dataclasses.replace(skeleton_of(WALK), limbs=())
    assert [older.names[joint] for joint in older.sensor_places[:4]] == [
        "LeftHand",
        "RightHand",
        "LeftFoot",
        "RightFoot",
    ]


def test_clip_with_z_up_below_a_resting_root_is_stood_upright():
    walk, z_up = with_joint_above(WALK, WALK.names[0], "Armature"), from_axis_angle(torch.tensor([torch.pi / 2, 0, 0]))
    other = dataclasses.replace(walk, rotations=z_up @ walk.rotations @ z_up.T, translations=walk.translations @ z_up.T)
    found = in_one_rest_pose({"other": other}, [walk], find_sensor_joints(walk.names, {}, None))["other"]
    torch.testing.assert_close(found.in_world()[0], walk.in_world()[0], atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("motion")
    (folder / "clips").mkdir()
    for name, walk in made_up_walks(3, 45).items():
        write_bvh(folder / "clips" / f"{name}.bvh", walk)
    (folder / "short.yaml").write_text("phases: {only: {steps: 1}}")
    flags = f"--task.data {folder}/clips --config {folder}/short.yaml --media.samples 0 --task.width 8"
    return train("motion", folder / "run", flags)


def test_animate_calibrates_a_raw_recording(run, tmp_path):
    model, chance = load_model(run), np.random.default_rng(0)
    clip = clips.to_clip(read_bvh(run.parent / "clips" / "walk-0.bvh"), model.skeleton)
    whole = with_poses(clip, model.skeleton, model.mean_pose, chance)
    found = []
    for name, measured in zip(
        "ab", ideal_and_raw(whole, model.skeleton, Sensors(orientation_bias=0), chance), strict=True
    ):
        write_recording(tmp_path / f"{name}.csv", measured)
        animate.main([str(run), str(tmp_path / f"{name}.csv")])
        positions = read_bvh(tmp_path / f"{name}.bvh").in_world()[0]
        found.append((positions - positions[:, :1])[..., 1])  # heights, since the heading is free
    assert len(found[0]) == len(whole.root)
    assert (found[0] - found[1]).abs().mean() < 0.02


def test_animate_refuses_a_pelvis_that_is_never_upright_unless_the_person_lies(run, recording):
    path, _, measured = recording
    z_up = from_axis_angle(torch.tensor([torch.pi / 2, 0, 0]))
    write_recording(path, dataclasses.replace(measured, orientations=z_up @ measured.orientations))
    with pytest.raises(UserError, match=r"never upright.* where y is up"):
        animate.main([str(run), str(path)])
    animate.main([str(run), str(path), "--lying"])
    assert len(read_bvh(path.with_suffix(".bvh")).rotations) == 60
