import csv
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from launching import Job, assert_same_run, checkpoints, curve, results, train
from scipy.spatial.transform import Rotation

from accel_train import UserError
from accel_train.recipes.motion import Motion, clips, measures
from accel_train.recipes.motion.animate import animate
from accel_train.recipes.motion.bvh import read_bvh, write_bvh
from accel_train.recipes.motion.clips import Clip
from accel_train.recipes.motion.sensors import Sensors, record
from accel_train.recipes.motion.skeleton import find_sensor_joints, find_skeleton
from accel_train.recipes.motion.walks import made_up_walks
from accel_train.recipes.rotations import degrees_between, from_axis_angle

SMALL = "--task.width 48 --task.layers 2 --task.window 16 --batch-size 8 --micro-batch-size 4 --optim.warmup 5"
ARM = """HIERARCHY
ROOT base
{
  OFFSET 9 9 9
  CHANNELS 6 Xposition Yposition Zposition FIRST
  JOINT upper arm
  {
    OFFSET 0 2 0
    CHANNELS 3 SECOND
    JOINT hand {
      OFFSET 1e0 0 .5
      CHANNELS 0
      End Site { OFFSET 0 0 1 }
    }
  }
}
MOTION
Frames: 2
Frame Time: .04
1 2 3 10 20 30 40 50 60
4 5 6 -70 80 15 25 -35 45
"""


def arm(first="ZXY", second="XYZ"):
    return ARM.replace("FIRST", " ".join(f"{a}rotation" for a in first)).replace(
        "SECOND", " ".join(f"{a}rotation" for a in second)
    )


def read(tmp_path, content):
    (tmp_path / "clip.bvh").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_bvh(tmp_path / "clip.bvh")


@pytest.fixture(scope="module")
def walk():
    animation = made_up_walks(1)["walk-0"]
    skeleton = find_skeleton([animation], find_sensor_joints(animation.names, {}, ""), None)
    return animation, skeleton, clips.to_clip(animation, skeleton)


@pytest.mark.parametrize("order", ["".join(axes) for axes in itertools.permutations("XYZ")])
def test_forward_kinematics_equal_scipys_for_any_order_joint_by_joint(tmp_path, order):
    positions, turns = read(tmp_path, arm(order, order[::-1])).in_world()
    base, upper = Rotation.from_euler(order, [-70, 80, 15], True), Rotation.from_euler(order[::-1], [25, -35, 45], True)
    assert positions[1, 2].numpy() == pytest.approx(
        np.array([4, 5, 6]) + base.apply([0, 2, 0]) + (base * upper).apply([1, 0, 0.5]), abs=1e-5
    )
    assert turns[1, 2].numpy() == pytest.approx((base * upper).as_matrix(), abs=1e-5)


@pytest.mark.parametrize(
    "content",
    [
        arm().replace("\n", " \r\n").replace("  ", "\t").replace("Frames: ", "Frames:\t") + "\r\n\r\n",
        arm().replace("Frames: 2", "Frames: 3"),
        arm().replace("Frames: 2", "Frames: 1").replace("\n", "\r"),
        arm() + "7 8 9 1",
        arm().replace("rotation", "ROTATION").encode("utf-8-sig"),
    ],
    ids=range(5),
)
def test_bvh_as_tools_write_it(tmp_path, content):
    found = read(tmp_path, content)
    assert found.names == ["base", "upper arm", "hand"]
    assert found.frame_seconds == 0.04
    torch.testing.assert_close(found.in_world(), read(tmp_path, arm()).in_world())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MOTION", "", "no MOTION"),
        (" 50 60", " 50", "frame 1 has 8 values"),
        ("}\nMOTION", "MOTION", "braces"),
        ("80", "nan", "not finite"),
    ],
)
def test_bvh_that_cannot_be_read_says_why(tmp_path, old, new, message):
    with pytest.raises(UserError, match=f"clip.bvh.*{message}"):
        read(tmp_path, arm().replace(old, new))


def test_written_bvh_reads_the_same_here_and_in_bvhio(tmp_path, walk):
    bvhio, (_, skeleton, clip) = pytest.importorskip("bvhio"), walk
    turns = from_axis_angle(torch.randn(3, len(skeleton.names), 3))
    turns[1] = from_axis_angle(torch.tensor([torch.pi / 2, 0, 0])) @ from_axis_angle(
        torch.tensor([0, 0.3, 0])
    )  # gimbal lock
    write_bvh(tmp_path / "clip.bvh", clips.to_animation(Clip(turns, clip.root[:3]), skeleton))
    expected = skeleton.positions(turns) + clip.root[:3, None]
    written = read_bvh(tmp_path / "clip.bvh")
    order = [written.names.index(name) for name in skeleton.names]
    torch.testing.assert_close([part[:, order] for part in written.in_world()], [expected, turns], atol=1e-4, rtol=0)
    joints = {
        joint.Name: list(joint.PositionWorld)
        for joint, _, _ in bvhio.readAsHierarchy(str(tmp_path / "clip.bvh")).loadPose(2).layout()
    }
    assert np.array([joints[name] for name in skeleton.names]) == pytest.approx(expected[2].numpy(), abs=1e-3)


@pytest.mark.parametrize(
    "names",
    [
        "rig:LeftForeArm rig:RightForeArm rig:LeftLeg rig:RightLeg rig:Head rig:Hips LeftUpLeg",
        "LowerArm_L LowerArm_R LowerLeg_L LowerLeg_R Head Hips joint_Root",
        "LeftElbow RightElbow LeftKnee RightKnee Head Hips LeftHip",
        "lForeArm rForeArm lShin rShin head hip lThigh",
        "Bip01_L_Forearm Bip01_R_Forearm Bip01_L_Calf Bip01_R_Calf Bip01_Head Bip01_Pelvis Bip01",
    ],
)
def test_sensor_joints_are_found_from_common_names(names):
    assert find_sensor_joints(names.split(), {}, "") == list(range(6))
    odd = ["Bone.1", *names.split()[1:]]
    with pytest.raises(UserError, match=r"--task.joints left_forearm JOINT"):
        find_sensor_joints(odd, {}, "")
    assert find_sensor_joints(odd, {"left_forearm": "Bone.1"}, "") == list(range(6))


def test_unit_rate_and_up_make_no_difference(walk):
    animation, skeleton, clip = walk
    inches = dataclasses.replace(
        animation,
        translations=animation.translations[::2] / 0.0254,
        rotations=animation.rotations[::2].clone(),
        frame_seconds=1 / 15,
    )
    z_up = from_axis_angle(torch.tensor([torch.pi / 2, 0, 0]))
    inches.rotations[:, 0], inches.translations[:, 0] = (
        z_up @ inches.rotations[:, 0],
        inches.translations[:, 0] @ z_up.T,
    )
    found = find_skeleton([inches], list(skeleton.sensors), None)
    assert (found.meters_per_unit, found.up, skeleton.meters_per_unit, skeleton.up) == (0.0254, [0, 0, 1], 1, [0, 1, 0])
    same = clips.to_clip(inches, found)
    assert (same.root @ z_up - clip.root[:-1]).abs().max() < 0.03
    assert degrees_between(z_up.T @ same.rotations, clip.rotations[:-1]).mean() < 0.5


def test_sensors_read_closed_forms_and_each_fault_shows(walk):
    _, skeleton, clip = walk
    seconds = torch.arange(400)[:, None] / 30
    pushed = Clip(torch.eye(3).expand(400, len(skeleton.names), 3, 3), seconds**2 * torch.tensor([0.5, 0, 0]))
    quiet = {"acceleration_noise": 0, "orientation_noise": 0, "orientation_bias": 0, "uwb_noise": 0}

    def readings(clip=pushed, **faults):
        values = record(clip, skeleton, Sensors(**quiet | faults), True).readings[1:-1]
        return values[:, :45], 10 * values[:, 45:63], values[:, -15:] / 3

    orientations, accelerations, distances = readings(normalize_distances=False)
    assert accelerations.mean(0).tolist() == pytest.approx([1, 0, 0] * 6, abs=0.01)
    assert distances[0, 0] == pytest.approx(0.4, abs=1e-4)
    assert readings()[2][0, 0] == pytest.approx(0.4 / skeleton.height, abs=1e-4)
    assert not readings(uwb=False)[2].any()
    assert (readings(acceleration_noise=2)[1] - accelerations).std() == pytest.approx(2, rel=0.1)
    assert (readings(uwb_noise=0.1, normalize_distances=False)[2] - distances).std() == pytest.approx(0.1, rel=0.1)
    biased, noisy = readings(orientation_bias=5)[0] - orientations, readings(orientation_noise=5)[0] - orientations
    assert biased.abs().max() > 0.02
    assert biased.std(0).max() < 1e-5
    assert noisy.std(0).max() > 0.05
    assert readings(acceleration_limit=0.25)[1].max() == pytest.approx(0.25, abs=1e-3)
    assert len(readings(clip, uwb_rate=5)[2].unique_consecutive(dim=0)) == 30
    assert [
        int((part == 0).all(0).sum())
        for part in readings(clip, dropped="head", acceleration_noise=1, orientation_noise=1)
    ] == [9, 3, 5]


def test_measures_equal_closed_forms(walk):
    skeleton, seconds = walk[1], torch.arange(300)[:, None] / 30
    resting = torch.eye(3).repeat(300, len(skeleton.names), 1, 1)
    truth, bent = Clip(resting, seconds * torch.tensor([0, 0, 1.0])), resting.clone()
    bent[:, skeleton.names.index("LeftArm")] = from_axis_angle(torch.tensor([0, 0, torch.pi / 3]))

    def means(tallies):
        return {name: float(total / count) for name, (total, count) in tallies.items()}

    found = means(measures.errors(Clip(bent, truth.root * 0.9), truth, skeleton))
    assert [found[key] for key in ("sip_deg", "angle_deg", "position_cm")] == pytest.approx(
        [60 / 4, 60 / 16, 2 * 28 / 16], rel=1e-4
    )
    assert [found[f"translation_cm_{n}m"] for n in (1, 7)] == pytest.approx([10, 70], abs=0.4)
    joints = skeleton.positions(resting[0])[:, 1]
    assert sum(share for _, share in measures.segments(skeleton)) == pytest.approx(1)
    height = sum(share * joints[amid].mean().item() for amid, share in measures.segments(skeleton)) + 0.89
    speeding = means(measures.plausibility(Clip(resting[:30], seconds[:30] ** 2 * torch.tensor([0, 0, 1.0])), skeleton))
    assert speeding["balance_cm"] == pytest.approx(100 * height * 2 / 9.81, rel=1e-3)
    assert speeding["jitter"] < 0.01
    assert means(measures.plausibility(Clip(resting[:30], seconds[:30] ** 3 * torch.tensor([1.0, 0, 0])), skeleton))[
        "jitter"
    ] == pytest.approx(6, rel=0.01)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("clips")
    for name, animation in made_up_walks(20, 90).items():
        write_bvh(path / f"{name}.bvh", animation)
    return path


def test_clips_with_different_skeletons_are_named(out, folder, tmp_path):
    (tmp_path / "odd.BVH").write_text(arm())
    with pytest.raises(UserError, match="walk-0 and more/odd have different skeletons: 16 and 3 joints"):
        train("motion", out, f"--task.data {folder} --task.test-sets more {tmp_path}")


def test_learns_in_two_phases_and_exports_the_test_clips_only(out, folder, tmp_path):
    figures = results(
        train(
            "motion",
            out,
            f"{SMALL} --task.data {folder} --steps 300 --micro-batch-size 8 --eval.every 60 --log.gradients-every 60",
        )
    )
    assert figures["val/position_cm"] < figures["val/position_cm_baseline"] / 2
    assert "best_step" in figures
    assert [row["set"] for row in csv.DictReader((out / "results.csv").open())] == ["val", "test/clean", "test/noisy"]
    assert list(curve(out, "gradients/cosine/pose-position")) == [60, 120, 180, 240, 300]
    training, val, test = clips.split_names([path.stem for path in folder.iterdir()])
    assert len({*training, *val, *test}) == 20
    assert {path.stem for path in (out / "predictions" / "clean").iterdir()} == set(test)
    gaps = []
    for name in test:
        found, truth = (
            read_bvh(path / f"{name}.bvh").in_world()[0] for path in (out / "predictions" / "clean", folder)
        )
        gaps.append(100 * ((found - found[:, :1]) - (truth - truth[:, :1])).norm(dim=-1).mean().item())
    assert np.mean(gaps) == pytest.approx(figures["test/clean/position_cm"], rel=1e-3)
    assert list(out.glob("media/final/translation-error/*.png"))
    assert list(out.glob("media/val/prediction-truth/*.gif"))

    animate(out, out / "example-recording.csv", tmp_path / "animated.bvh")
    animated, exported = read_bvh(tmp_path / "animated.bvh"), read_bvh(out / "predictions" / "noisy" / f"{test[0]}.bvh")
    torch.testing.assert_close(animated.in_world()[0], exported.in_world()[0], atol=1e-3, rtol=0)
    (tmp_path / "new").mkdir()
    write_bvh(tmp_path / "new" / "fresh.bvh", made_up_walks(21, 40)["walk-20"])
    train("motion", out, f"--eval-only --task.test-sets new {tmp_path}/new")
    assert len(read_bvh(out / "eval" / "predictions" / "new" / "fresh.bvh").rotations) == 40


def test_killed_in_the_second_phase_and_on_two_processes(out, other, folder, tmp_path):
    flags = f"{SMALL} --task.data {folder} --steps 50 --checkpoint.every 4 --media.samples 0"
    job = Job("motion", out, flags)
    job.wait_until(lambda: checkpoints(out / "phases" / "noisy"))
    job.kill()
    assert not (out / "results.json").exists()
    assert_same_run(train("motion", out, flags), train("motion", other, flags))
    assert "DDP" in Job("motion", tmp_path / "two", flags, processes=2).succeed().output
    assert curve(tmp_path / "two", "train/loss") == pytest.approx(curve(other, "train/loss"), rel=1e-3)


def test_scale_channels_may_only_hold_ones(tmp_path):
    text = arm().replace("CHANNELS 0", "CHANNELS 1 Xscale").replace(" 60\n", " 60 1\n")
    found = read(tmp_path, text.replace(" 45\n", " 45 1\n"))
    torch.testing.assert_close(found.in_world(), read(tmp_path, arm()).in_world())
    with pytest.raises(UserError, match="scales the joint hand"):
        read(tmp_path, text.replace(" 45\n", " 45 1.5\n"))


def test_clips_shorter_than_the_window_are_left_out_with_a_warning(tmp_path, caplog):
    walks = made_up_walks(6, 40)
    short = clips.split_names(list(walks))[0][0]
    for name, animation in (walks | {short: made_up_walks(1, 12)["walk-0"]}).items():
        write_bvh(tmp_path / f"{name}.bvh", animation)
    task = Motion(data=tmp_path, window=16)
    task.build_data()
    assert f"1 clips, such as {short}, have under 16 frames" in caplog.text
    assert short not in dict(task.rest.clips)


def test_training_windows_get_no_picture(folder):
    task = Motion(data=folder, window=16)
    assert task.visualize(None, task.build_data().train.__getitems__([0])) == {}
