import json
import subprocess
import sys

import PIL.Image
import pytest
import torch
from launching import Job, assert_same_run, curve, results, train, weights

from accel_train import UserError, load_model
from accel_train.recipes.radiance.grid import SparseGrid
from accel_train.recipes.radiance.marching import Paths, march, step_length
from accel_train.recipes.scenes import shapes
from accel_train.recipes.scenes.interpolation import blend, corner_weights

SMALL = "--steps 320 --batch-size 512 --task.resolution 48 --task.turntable-frames 3 --checkpoint.every 50"


def write_blender_scene(folder, on_grey=False):
    scene = shapes.built_in_scene(downscale=3)
    for split, views in {"train": scene.train + scene.val, "test": scene.test}.items():
        (folder / split).mkdir(parents=True)
        frames = []
        for number, view in enumerate(views):
            image = PIL.Image.fromarray(view.rgba.numpy())
            if on_grey:
                image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "grey"), image).convert("RGB")
            image.save(folder / split / f"{number}.png")
            pose = view.camera.T_world_camera * torch.tensor([1, -1, -1, 1])
            frames.append({"file_path": f"./{split}/{number}", "transform_matrix": pose.tolist()})
        (folder / f"transforms_{split}.json").write_text(json.dumps({"camera_angle_x": 0.72, "frames": frames}))
    return folder


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_blender_scene(tmp_path_factory.mktemp("scene"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, scene):
    return train("radiance", tmp_path_factory.mktemp("radiance"), f"{SMALL} --task.data {scene}")


def test_test_psnr_is_the_mean_over_whole_images_on_white(trained):
    model, scores = load_model(trained), []
    for view in shapes.built_in_scene(downscale=3).test:
        rgb, alpha = (view.rgba / 255).split([3, 1], dim=2)
        scores.append(-10 * (model.render(view.camera).rgb - (rgb * alpha + 1 - alpha)).square().mean().log10().item())
    assert results(trained)["test/psnr"] == pytest.approx(sum(scores) / len(scores), abs=1e-3)
    assert results(trained)["test/psnr"] > 26
    assert results(trained)["test/ssim"] > 0.9


def test_depth_lies_on_the_true_surface_and_empty_space_is_dropped(trained):
    model, camera = load_model(trained), shapes.built_in_scene(downscale=3).test[0].camera
    seen, (origins, directions) = model.render(camera), camera.rays()
    points = (origins + seen.depth.view(-1, 1) * directions)[seen.opacity.flatten() > 0.9]
    assert len(points) > 100
    assert shapes.signed_distance(points).abs().median() < 0.05
    assert model.grid.resolution == 48
    assert len(model.grid.cells) < 0.4 * 48**3


def test_run_folder_renders_again_in_a_fresh_process_without_the_data(trained):
    code = f"import accel_train; m = accel_train.load_model({str(trained)!r})"
    code += "; print(m.render(m.orbit.camera(0.3, 24)).rgb.mean().item())"
    model = load_model(trained)
    expected = model.render(model.orbit.camera(0.3, 24)).rgb.mean().item()
    assert expected < 0.98
    assert float(subprocess.check_output([sys.executable, "-c", code])) == pytest.approx(expected)
    assert PIL.Image.open(trained / "media/final/turntable/step-00000320.gif").n_frames == 3
    assert PIL.Image.open(trained / "media/val/render-truth-error-depth-opacity/step-00000320.png").size == (160, 32)


def test_run_stopped_between_refinements_ends_on_the_same_weights(out, scene, trained):
    train("radiance", out, f"{SMALL} --task.data {scene}", stop_at=150)
    assert_same_run(train("radiance", out, f"{SMALL} --task.data {scene} --workers 1"), trained)


def test_two_processes_equal_one_through_refinements(out, other, scene):
    flags = f"{SMALL} --task.data {scene} --steps 130 --micro-batch-size 256 --task.background 0 0 0"
    Job("radiance", out, flags, processes=2).succeed()
    assert weights(out)["grid.resolution"] == 24
    assert curve(out, "val/psnr") == pytest.approx(curve(train("radiance", other, flags), "val/psnr"), abs=0.01)


def test_photos_without_alpha_get_an_unbounded_field(out, tmp_path):
    train(
        "radiance", out, f"{SMALL} --task.resolution 64 --task.data {write_blender_scene(tmp_path / 's', on_grey=True)}"
    )
    assert not load_model(out).bounds.is_bounded
    assert results(out)["test/psnr"] > 22


def test_missing_folder_is_named_before_anything_is_written(out):
    with pytest.raises(UserError, match=r"--task.data nowhere does not exist"):
        train("radiance", out, "--task.data nowhere")
    assert not out.exists()


def random_grid():
    torch.manual_seed(0)
    grid = SparseGrid(torch.rand(24, 24, 24) < 0.003, 0.0, channels=3)
    torch.nn.init.normal_(grid.features)
    return grid


def test_splitting_cells_leaves_the_field_as_it_is():
    grid, points = random_grid(), torch.rand(200_000, 3) * 2 - 1

    def field():
        cells, positions = grid.locate(points)
        used = cells >= 0
        return used, blend(grid.features, grid.lookup.corner_rows[cells[used]], corner_weights(positions[used].frac()))

    before = field()
    grid.rebuild(torch.ones(len(grid.cells), dtype=torch.bool), subdivide=True)
    torch.testing.assert_close(field(), before, atol=1e-2, rtol=0)


def test_skipping_empty_space_misses_no_sample():
    grid, directions = random_grid(), torch.nn.functional.normalize(torch.randn(3000, 3), dim=1)
    paths = Paths(-2 * directions + torch.rand(3000, 3) - 0.5, directions, is_bounded=True)
    marks = paths.first[:, None] + step_length(grid) * (torch.arange(80) + 0.5)
    cells, _ = grid.locate(paths.points(torch.arange(3000), marks))
    every = ((cells >= 0) & (marks < paths.last[:, None]).flatten()).sum()
    assert every > 100
    assert abs(len(march(grid, paths, jitter=False).rays) - every) <= 1
