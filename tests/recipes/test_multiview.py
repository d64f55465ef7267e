import json
import math

import numpy as np
import PIL.Image
import pytest
import torch
import trimesh
from launching import Job, assert_same_run, checkpoints, curve, results, train, weights
from scipy.spatial.transform import Rotation

from accel_train import UserError
from accel_train.recipes import rotations
from accel_train.recipes.multiview import Multiview, geometry
from accel_train.recipes.multiview.adjustment import Cameras, adjust
from accel_train.recipes.multiview.baseline import fit_blind_guess
from accel_train.recipes.multiview.data import GAP, TrainingSets, ValidationSets, fixed_set, split_point
from accel_train.recipes.multiview.matching import Matches, ordered_pairs
from accel_train.recipes.multiview.reconstruct import reconstruct
from accel_train.recipes.multiview.recordings import read_recordings
from accel_train.recipes.multiview.rooms import made_up_room

SMALL = "--task.size 32 24 --task.width 32 --task.layers 1 --batch-size 4 --micro-batch-size 2 --optim.warmup 5"


@pytest.fixture(scope="module")
def room():
    return made_up_room(0, (96, 72))


def write_room(folder, room, count=60):
    folder.mkdir(parents=True)
    fx, fy, cx, cy = (room.intrinsics * torch.tensor([96, 72, 96, 72])).tolist()
    np.savetxt(folder / "camera-intrinsics.txt", [[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    for n in range(count):
        depth = (room.depth[n].float() * 1000).numpy().astype(np.uint16)
        depth[0, :2] = 0, 65535
        PIL.Image.fromarray(room.rgb[n].permute(1, 2, 0).numpy()).save(folder / f"frame-{n}.color.png")
        PIL.Image.fromarray(depth).save(folder / f"frame-{n}.depth.png")
        np.savetxt(folder / f"frame-{n}.pose.txt", room.T_world_camera[n], newline="\r\n")
    return folder


def test_rotations_equal_scipys():
    vectors = torch.cat([torch.randn(50, 3), torch.zeros(1, 3)])
    ours, theirs = rotations.from_axis_angle(vectors), Rotation.from_rotvec(vectors.numpy())
    assert ours.numpy() == pytest.approx(theirs.as_matrix(), abs=1e-5)
    torch.testing.assert_close(rotations.from_6d(rotations.to_6d(ours) * 2), ours)
    expected = np.degrees((theirs[:-1].inv() * theirs[1:]).magnitude())
    assert rotations.degrees_between(ours[:-1], ours[1:]).numpy() == pytest.approx(expected, abs=0.1)


def test_targets_of_turned_views_lie_on_one_wall_at_mean_distance_1_under_any_precision(room):
    wall = geometry.pixel_rays(room.intrinsics, 72, 96)
    poses = torch.eye(4).repeat(2, 1, 1)
    poses[1, :3] = torch.cat(
        [rotations.from_axis_angle(torch.tensor([0.1, 0.2, 0])), torch.tensor([[0.5], [0], [-1]])], 1
    )
    depth = torch.stack([(3 - pose[2, 3]) / (wall @ pose[2, :3]) for pose in poses])  # the plane z = 3
    recording = type(room)(room.rgb[:2], depth, poses, room.intrinsics)
    batch = TrainingSets(recording, 2, (64, 48), (4, 4), degrees=10).__getitems__([0, 1])
    with torch.autocast("cpu", torch.bfloat16):
        truth = geometry.normalized_targets(batch.T_world_camera, batch.intrinsics, batch.depth)
    assert truth.points.dtype == torch.float32
    assert 0.5 < (batch.depth > 0).float().mean() < 1
    for points, true_depth, raw_depth, pose in zip(
        truth.points, truth.depth, batch.depth, batch.T_world_camera[:, 0], strict=True
    ):
        points, scale = points[true_depth > 0], raw_depth.max() / true_depth.max()
        assert points.norm(dim=1).mean().item() == pytest.approx(1, rel=1e-4)
        assert ((points * scale) @ pose[2, :3] + pose[2, 3] - 3).abs().max() < 0.02
    torch.testing.assert_close(truth.rotations[:, 0], torch.eye(3).expand(2, 3, 3))


def test_camera_and_depth_figures_equal_closed_forms():
    still, places = torch.eye(3).expand(1, 2, 3, 3), torch.tensor([[[0.0, 0, 0], [1, 0, 0]]])
    truth = geometry.Geometry(still, places, None, None, None)
    turned = rotations.from_axis_angle(torch.tensor([[[0, 0, 0], [0, 0, math.radians(10.5)]]]))
    backwards = torch.tensor([[[0, 0, 0], [-5 * math.cos(0.1), 5 * math.sin(0.1), 0]]])
    errors = geometry.pair_errors(turned, backwards, truth)
    assert [error.item() for error in errors] == pytest.approx([10.5, math.degrees(0.1)], abs=0.01)
    assert geometry.auc30(*errors).item() == pytest.approx(20 / 30)
    assert geometry.auc30(*geometry.pair_errors(still, places * 0, truth)).item() == 0
    assert geometry.abs_rel(torch.full((1, 4), 7.0), torch.tensor([[1.0, 2, 4, 0]])).item() == pytest.approx(
        (1 + 0.5) / 3
    )


@pytest.mark.parametrize("is_guess_good", [True, False])
def test_adjustment_finds_the_true_cameras_from_matches_of_which_a_third_are_wrong(room, is_guess_good, monkeypatch):
    monkeypatch.setattr("accel_train.recipes.multiview.adjustment.POLISHING_SCALES", ())  # which needs no matches
    torch.manual_seed(0)
    frames = fixed_set(room, torch.tensor([30, 38, 46]), (64, 48))
    images, K = frames.images[None], frames.intrinsics[None]
    truth = geometry.normalized_targets(frames.T_world_camera[None], K, frames.depth[None])
    cells = torch.nn.functional.avg_pool2d(truth.points[0].permute(0, 3, 1, 2), 4).flatten(2).mT
    seen = torch.stack([(cells[a] - truth.positions[0, b]) @ truth.rotations[0, b] for a, b in ordered_pairs(3)])
    places = 2 * seen[..., :2] / seen[..., 2:] * K[0, 0, :2]
    places = places.where(torch.rand(6, 192, 1) > 1 / 3, torch.rand(6, 192, 2) * 2 - 1)
    off = rotations.from_axis_angle(torch.tensor([[0.0, 0, 0], [0, 2, 0], [2, 0, 0]]) * (0.02 if is_guess_good else 1))
    guess, matches = Cameras(off @ truth.rotations, 0 * truth.positions), Matches(places[None], torch.ones(1, 6, 192))
    turns, ways = geometry.pair_errors(*adjust(guess, K, truth.depth, images, matches)[0], truth)
    assert turns.max() < 0.5
    assert ways.max() < 5
    unmatched = adjust(guess, K, truth.depth, images, Matches(matches.places, 0 * matches.weights))
    torch.testing.assert_close(unmatched, (guess, truth.depth))


def test_polishing_finds_cameras_that_coarse_matches_miss_by_a_degree(room):
    frames = fixed_set(room, torch.tensor([30, 34, 38]), (64, 48))
    K = frames.intrinsics[None]
    truth = geometry.normalized_targets(frames.T_world_camera[None], K, frames.depth[None])
    off = rotations.from_axis_angle(torch.tensor([[0.0, 0, 0], [0, 0.03, 0], [0.03, 0, 0]])) @ truth.rotations
    cells = geometry.pixel_rays(K[0], 12, 16) * torch.nn.functional.avg_pool2d(truth.depth[0], 4)[..., None]
    cells = cells.flatten(1, 2) @ off[0].mT + truth.positions[0, :, None]
    seen = torch.stack([(cells[a] - truth.positions[0, b]) @ off[0, b] for a, b in ordered_pairs(3)])
    matches = Matches((2 * seen[..., :2] / seen[..., 2:] * K[0, 0, :2])[None], torch.ones(1, 6, 192))
    found, _ = adjust(Cameras(off, truth.positions), K, truth.depth, frames.images[None], matches)
    before = geometry.pair_errors(off, truth.positions, truth)[0]
    assert geometry.pair_errors(*found, truth)[0].mean() < before.mean() / 2


def test_blind_guess_is_perfect_for_a_camera_that_always_moves_alike(room):
    step = torch.eye(4)
    step[:3, :3], step[:3, 3] = rotations.from_axis_angle(torch.tensor([0, 0.02, 0])), torch.tensor([0.01, 0, 0.02])
    poses = torch.stack([step.matrix_power(n) for n in range(80)])
    steady = type(room)(room.rgb[:80], room.depth[:1].expand(80, -1, -1), poses, room.intrinsics)
    frames = fixed_set(steady, torch.tensor([45, 55, 65, 75]), (32, 24))
    truth = geometry.normalized_targets(frames.T_world_camera[None], frames.intrinsics[None], frames.depth[None])
    scores = fit_blind_guess([TrainingSets(steady, 40, (32, 24), (2, 4), 0)]).scores(truth)
    assert [float(value) for value in scores.values()] == pytest.approx([1, 0, 0], abs=0.01)


def test_frames_in_memory_are_bounded(tmp_path, room, monkeypatch):
    monkeypatch.setattr("accel_train.recipes.multiview.recordings.CACHE_BYTES", 3 * 5 * 96 * 72)
    [scene] = read_recordings(write_room(tmp_path / "room", room, 12), (96, 72)).values()
    scene.rgb[torch.arange(12)]
    for n in (0, 11):
        (tmp_path / "room" / f"frame-{n}.color.png").unlink()
    assert scene.rgb[torch.tensor([11])].equal(room.rgb[11:12])
    with pytest.raises(UserError, match="Cannot read the image"):
        scene.rgb[torch.tensor([0])]


def test_validation_is_the_end_of_a_recording_behind_a_gap(room):
    validation = ValidationSets([(room, range(split_point("room", room), 320))], (32, 24))
    assert validation[0].T_world_camera.equal(room.T_world_camera[[272, 282, 292, 302]])
    assert validation[-1].T_world_camera[-1].equal(room.T_world_camera[319])
    marked = type(room)(
        room.rgb, torch.arange(320.0).view(-1, 1, 1).expand(-1, 72, 96), room.T_world_camera, room.intrinsics
    )
    training = TrainingSets(marked, split_point("room", room) - GAP, (8, 8), (2, 6), degrees=0)
    batches = [training.__getitems__([len(training) - 1] * 20) for _ in range(20)]
    assert max(batch.depth.max() for batch in batches) == 256
    assert len({batch.depth.shape[1] for batch in batches}) > 3


def test_folders_of_frames_are_read_in_order_without_invalid_poses(tmp_path, room, caplog):
    folder = write_room(tmp_path / "a" / "seq", room, 12)
    write_room(tmp_path / "b", room, 3)
    (folder / "frame-1.pose.txt").write_text("-inf " * 16), (folder / "frame-2.pose.txt").write_text("0 " * 16)
    scenes = read_recordings(tmp_path, (96, 72))
    assert list(scenes) == ["a/seq", "b"]
    assert "2 of the 12 frames" in caplog.text
    scene, kept = scenes["a/seq"], [0, *range(3, 12)]
    torch.testing.assert_close(
        (scene.T_world_camera, scene.intrinsics, scene.rgb[torch.arange(10)]),
        (room.T_world_camera[kept], room.intrinsics, room.rgb[kept]),
    )
    depth = scene.depth[torch.arange(10)]
    assert not depth[:, 0, :2].any()
    assert (depth - room.depth[kept])[:, 1:].abs().max() < 0.01
    with pytest.raises(UserError, match="need at least 48"):
        split_point("b", scenes["b"])
    (folder / "camera-intrinsics.txt").write_text("585 0 320\n0 585 240\n0 0 1")
    with pytest.raises(UserError, match="does not fit images of 96×72"):
        read_recordings(tmp_path, (96, 72))


def test_turns_beat_the_blind_guess_in_another_room_and_images_become_a_cloud(out, room, tmp_path):
    figures = results(
        train("multiview", out, f"{SMALL} --micro-batch-size 4 --steps 400 --task.rooms 3 1 --data.weights room0 2")
    )
    assert figures["val/auc30_baseline"] > 0
    assert figures["val/rotation_deg"] < figures["val/rotation_deg_baseline"]
    reconstruct(out, write_room(tmp_path / "images", room, 9), tmp_path / "cloud.ply", frames=3, keep=0.5)
    assert len(trimesh.load(tmp_path / "cloud.ply").vertices) == 3 * (32 * 24 // 2 + 160)
    cameras = json.loads((tmp_path / "cloud.json").read_text())["cameras"]
    assert [camera["image"] for camera in cameras] == [f"frame-{n}.color.png" for n in (0, 4, 8)]
    reconstruct(out, tmp_path / "images", tmp_path / "one.ply", frames=1)
    with pytest.raises(UserError, match="exists"):
        reconstruct(out, tmp_path / "images", tmp_path / "cloud.ply")


def test_killed_and_on_two_processes(out, other, room, tmp_path):
    flags = f"{SMALL} --task.data {write_room(tmp_path / 'room', room)}"
    flags += " --task.repeat-reversed --steps 40 --checkpoint.every 5"
    job = Job("multiview", out, f"{flags} --workers 1")
    job.wait_until(lambda: checkpoints(out))
    job.kill()
    assert not (out / "results.json").exists()
    assert_same_run(train("multiview", out, flags), train("multiview", other, flags))
    assert "DDP" in Job("multiview", tmp_path / "two", flags, processes=2).succeed().output
    assert curve(tmp_path / "two", "train/loss") == pytest.approx(curve(other, "train/loss"), rel=1e-3)


def test_image_budget_fills_each_batch_and_covers_every_set_once(out, other):
    data = Multiview(size=(32, 24), rooms=(2, 1), frames=(2, 6), image_budget=12).build_data()
    batches = list(data.batch_sampler)
    assert len({index[:2] for batch in batches for index in batch}) == sum(map(len, batches)) == len(data.train)
    assert {(len(batch), batch[0][2]) for batch in batches[:-1]} == {(6, 2), (4, 3), (3, 4), (2, 5), (2, 6)}
    assert data.train.__getitems__(batches[0]).images.shape == (len(batches[0]), batches[0][0][2], 3, 24, 32)

    flags = "--task.size 32 24 --task.width 32 --task.layers 1 --task.rooms 1 1"
    flags += " --task.image-budget 8 --micro-batches 2 --steps 6"
    train("multiview", out, f"{flags} --workers 1", stop_at=3)
    assert_same_run(train("multiview", out, flags), train("multiview", other, flags))
    with pytest.raises(UserError, match="no room for one set of 4 frames"):
        Multiview(image_budget=3)


def test_pretrained_encoder_stays_frozen_and_out_of_checkpoints(out, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "dino")
    train("multiview", out, f"{SMALL} --steps 3 --task.rooms 1 1 --task.encoder {tmp_path}/dino")
    assert torch.equal(
        weights(out)["encoder.backbone.embeddings.cls_token"], weights(tmp_path / "dino")["embeddings.cls_token"]
    )
    assert not [name for name in weights(out / "checkpoints" / "step-00000003") if "backbone" in name]


def test_poses_far_from_the_origin_keep_their_millimetres(tmp_path, room):
    folder, poses = write_room(tmp_path / "room", room, 3), np.tile(np.eye(4), (3, 1, 1))
    poses[:, :3, 3] = [[500_000 + 0.001 * n, 5_400_000 + 0.002 * n, 300] for n in range(3)]
    for n, pose in enumerate(poses):
        np.savetxt(folder / f"frame-{n}.pose.txt", pose)
    [scene] = read_recordings(folder, (32, 24)).values()
    assert scene.T_world_camera[:, :3, 3].diff(dim=0).numpy() == pytest.approx(
        np.tile([0.001, 0.002, 0], (2, 1)), abs=1e-6
    )


def test_any_set_of_frames_is_scored_and_predicted_with_a_baseline_only_for_the_recipes_own_size():
    task = Multiview(size=(32, 24), width=32, layers=1, rooms=(1, 1), frames=(2, 2), image_budget=4)
    model, data = task.build_model(), task.build_data()
    pairs = data.train.__getitems__(next(iter(data.batch_sampler)))
    with torch.no_grad():
        assert list(task.metrics(model, pairs)) == ["auc30", "rotation_deg", "abs_rel"]
        outputs = task.predict_outputs(model, pairs)
    assert outputs["depth"].shape == pairs.depth.shape
    assert {len(values) for values in outputs.values()} == {len(pairs.images)}
