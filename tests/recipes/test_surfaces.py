"""The `sdf` and `surface` recipes."""

import numpy as np
import pytest
import torch
import trimesh
from launching import Job, assert_same_run, checkpoints, curve, results, train, weights
from test_radiance import write_blender_scene

from accel_train import UserError, load_model
from accel_train.recipes.scenes import shapes
from accel_train.recipes.scenes.hash_grid import HashGrid
from accel_train.recipes.sdf.pictures import sphere_trace
from accel_train.recipes.sdf.task import trained_levels
from accel_train.recipes.surface import Surface
from accel_train.recipes.surface.field import DistanceField

SDF = "--task.levels 3 --task.first-resolution 6 --task.log2-rows 12 --task.points 8192 --task.mesh-resolution 48"
SDF += " --batch-size 1024 --micro-batch-size 512 --data.redraw-every 3 --checkpoint.every 20 --eval.samples 2"
SURFACE = "--task.levels 4 --task.resolutions 8 48 --task.log2-rows 14 --task.width 32 --task.mesh-resolution 48"
SURFACE += " --batch-size 256 --micro-batch-size 128 --checkpoint.every 10 --eval.samples 1"
CENTER = np.array([3e6, -20.0, 7.0])


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    mesh, path = trimesh.creation.torus(30, 10).apply_translation(CENTER), tmp_path_factory.mktemp("ring") / "ring.obj"
    mesh.export(path)
    return path


def ring_distance(points):
    x, y, z = (points - CENTER).T
    return np.hypot(np.hypot(x, y) - 30, z) - 10


def test_sdf_learns_a_ring_far_from_the_origin_and_gives_it_back_there(out, ring):
    figures = results(train("sdf", out, f"{SDF} --task.data {ring} --steps 400"))
    assert figures["val/iou"] == figures["val/iou_level2"] > 0.95
    assert figures["val/iou"] > figures["val/iou_level0"]
    mesh = trimesh.load_mesh(out / "mesh.ply", process=False)
    assert np.abs(ring_distance(mesh.vertices)).mean() < 0.3
    assert mesh.is_watertight
    assert mesh.euler_number == 0
    assert 0.02 < figures["val/chamfer"] < 0.3
    points = CENTER + np.random.default_rng(0).uniform(-40, 40, (50_000, 3))
    is_inside, seems_inside = ring_distance(points) < 0, (load_model(out)(torch.tensor(points)) < 0).numpy()
    assert figures["val/iou"] == pytest.approx(
        (is_inside & seems_inside).sum() / (is_inside | seems_inside).sum(), abs=0.025
    )


@pytest.mark.parametrize(
    ("growth", "stages"),
    [
        ("one-by-one", [[0], [1], [2]]),
        ("increasing", [[0], [0, 1], [0, 1, 2]]),
        ("shrinking", [[0, 1, 2], [1, 2], [2]]),
        ("fine-to-coarse", [[2], [1, 2], [0, 1, 2]]),
        ("last-only", [[2], [2], [2]]),
    ],
)
def test_ways_of_growing(growth, stages):
    assert [list(trained_levels(growth, 3, fraction)) for fraction in (0, 0.5, 1)] == stages


def test_flat_mesh_is_refused_and_an_open_one_noted(out, tmp_path, capsys):
    (tmp_path / "flat.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    with pytest.raises(UserError, match="encloses no volume"):
        train("sdf", out, f"--task.data {tmp_path}/flat.obj")
    assert "open, along 3 edges" in capsys.readouterr().out


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_blender_scene(tmp_path_factory.mktemp("photos"), on_grey=True)


@pytest.mark.parametrize("recipe", ["sdf", "surface"])
def test_killed_while_levels_grow_and_on_two_processes(out, other, tmp_path, ring, photos, recipe):
    flags = f"{SDF} --task.data {ring} --steps 120" if recipe == "sdf" else f"{SURFACE} --task.data {photos} --steps 50"
    job = Job(recipe, out, f"{flags} --workers 1")
    job.wait_until(lambda: checkpoints(out))
    job.kill()
    assert not (out / "results.json").exists()
    assert_same_run(train(recipe, out, flags), train(recipe, other, flags))
    assert "DDP" in Job(recipe, tmp_path / "two", flags, processes=2).succeed().output
    assert curve(tmp_path / "two", "train/loss") == pytest.approx(curve(other, "train/loss"), rel=1e-3)


def test_surface_finds_the_built_in_shapes(out):
    figures = results(train("surface", out, f"{SURFACE} --task.downscale 2 --steps 350 --micro-batch-size 256"))
    mesh = trimesh.load_mesh(out / "mesh.ply", process=False)
    gaps = shapes.signed_distance(torch.tensor(mesh.vertices).float()).abs()
    assert gaps.mean() < 0.04
    assert gaps.mean() / 2 < figures["val/chamfer"] < 0.05
    assert figures["test/psnr"] > 20
    assert figures["val/eikonal"] < 0.2
    assert weights(out)["field.levels"] == 4
    red, _, blue, _ = mesh.visual.vertex_colors[np.linalg.norm(mesh.vertices - [0.42, -0.3, 0.29], axis=1) < 0.15].mean(
        0
    )
    assert red > 1.5 * blue  # the top of the ball


def test_finite_differences_equal_a_spheres_derivatives():
    field = DistanceField(HashGrid([8, 64], 2, 10), 8)
    torch.nn.init.zeros_(field.distance.weight)
    points = torch.nn.functional.normalize(torch.randn(2000, 3), dim=1) * 0.8
    probe = field.probe(points)
    torch.testing.assert_close(probe.gradients, points / 0.8, atol=0.03, rtol=0)
    assert probe.laplacians.mean().item() == pytest.approx(2 / 0.8, rel=0.02)


def test_hash_grid_is_continuous_and_uses_its_whole_table():
    grid = HashGrid([4, 64], channels=1, log2_rows=10)
    assert [len(table) for table in grid.tables] == [125, 1024]
    with torch.no_grad():
        grid.tables[0][:, 0] = torch.arange(125) // 25
        grid.tables[1].normal_()
    points = torch.rand(20_000, 3) * 2 - 1
    torch.testing.assert_close(grid(points)[:, 0], (points[:, 0] + 1) * 2)
    assert (grid(points + 1e-4) - grid(points)).abs().max() < 0.1
    assert not grid(points, levels=1)[:, 1].any()
    grid(points).sum().backward()
    assert grid.tables[1].grad.min() > grid.tables[1].grad.mean() / 3


def test_scan_counts_only_within_the_subjects_region(tmp_path):
    inside, outside = [[0.1, 0.2, 0.3], [-0.5, 0.25, 0]], [[9.0, 0, 0], [0, -9, 0], [0, 0, 9]]
    task = Surface(downscale=12, true_mesh=tmp_path / "scan.ply")
    trimesh.PointCloud(inside + outside).export(task.true_mesh)
    task.build_data()
    assert task.truth.points.numpy() == pytest.approx(np.array(inside))
    trimesh.PointCloud(outside).export(task.true_mesh)
    with pytest.raises(UserError, match="lies in the subject's region"):
        task.build_data()


def test_traced_rays_end_on_a_ball_or_miss_it():
    origins, directions = torch.tensor([[0.0, 0, -3], [0, 0.8, -3]]), torch.tensor([0.0, 0, 1]).repeat(2, 1)
    depth, has_hit = sphere_trace(lambda points: points.norm(dim=1) - 0.5, origins, directions)
    assert has_hit.tolist() == [True, False]
    assert depth[0].item() == pytest.approx(2.5, abs=1e-3)
