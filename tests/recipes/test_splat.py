import dataclasses
import json
import math

import av
import numpy as np
import PIL.Image
import plyfile
import pytest
import torch
import torch.nn.functional as F
from dense_splats import dense_render
from launching import Job, assert_same_run, checkpoints, curve, results, train, weights
from test_radiance import write_blender_scene

from accel_train import UserError, load_model
from accel_train.commands.check import check
from accel_train.commands.render import render
from accel_train.recipes.scenes import shapes
from accel_train.recipes.scenes.cameras import look_at
from accel_train.recipes.scenes.quality import psnr
from accel_train.recipes.scenes.views import View
from accel_train.recipes.splat.data import undistorted

SMALL = "--steps 300 --task.densify-every 40 --task.turntable-frames 2 --checkpoint.every 20 --micro-batch-size 1"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return f"{SMALL} --task.data {write_blender_scene(tmp_path_factory.mktemp('scene'))}"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, flags):
    return train("splat", tmp_path_factory.mktemp("splat"), flags)


def test_it_grows_to_its_budget_and_finds_the_surface(trained):
    counts = list(curve(trained, "train/splats").values())
    assert counts[0] < 300
    assert 500 < counts[-1] <= 32 * 32
    assert results(trained)["test/psnr"] > 24
    camera = shapes.built_in_scene(downscale=3).test[0].camera
    seen, (origins, directions) = load_model(trained).render(camera), camera.rays()
    points = (origins + seen.depth.view(-1, 1) * directions)[seen.opacity.flatten() > 0.9]
    assert len(points) > 100
    assert shapes.signed_distance(points).abs().median() < 0.1


def test_ply_shows_the_same_picture_to_an_independent_reader_and_renderer(trained):
    vertices = plyfile.PlyData.read(trained / "splats.ply")["vertex"]

    def columns(*names):
        return torch.from_numpy(np.stack([vertices[name] for name in names], axis=1)).double()

    def numbered(name, count):
        return columns(*(f"{name}_{number}" for number in range(count)))

    coefficients = torch.cat([numbered("f_dc", 3)[:, None], numbered("f_rest", 45).view(-1, 3, 15).mT], dim=1)
    camera = shapes.built_in_scene(downscale=3).test[1].camera
    shape = columns(*"xyz"), numbered("scale", 3), numbered("rot", 4), columns("opacity")[:, 0]
    image = dense_render(*shape, coefficients, camera, is_antialiased=True).float()
    assert len(vertices.properties) == 62
    assert coefficients[:, 9:].abs().max() > 0.01
    expected = (image[:3] + image[3:]).clamp(0, 1).permute(1, 2, 0)
    torch.testing.assert_close(load_model(trained).render(camera).rgb, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("scale", [0.5, 4])
def test_picture_of_another_size_shows_the_same(trained, scale):
    model, camera = load_model(trained), shapes.built_in_scene(downscale=3).test[0].camera
    pictures = [model.render(camera.resized(side, side)).rgb.permute(2, 0, 1) for side in (32, int(32 * scale))]
    first, second = (F.adaptive_avg_pool2d(picture, int(32 * min(1, scale))) for picture in pictures)
    assert psnr((first - second).square().mean()) > 31


def test_opaque_photos_give_opaque_splats(out, tmp_path):
    scene = write_blender_scene(tmp_path / "scene", on_grey=True)
    for path in scene.rglob("*.png"):
        PIL.Image.open(path).point(lambda value: min(255, 2 * value)).save(path)
    model = load_model(train("splat", out, f"{SMALL} --task.data {scene}"))
    assert model.render(shapes.built_in_scene(downscale=3).train[0].camera).opacity.mean() > 0.9


def test_run_killed_while_it_densifies_ends_on_the_same_bits(out, flags, trained):
    job = Job("splat", out, flags)
    job.wait_until(lambda: max(checkpoints(out), default=0) >= 60)
    job.kill()
    assert max(checkpoints(out)) < 150
    assert_same_run(train("splat", out, flags), trained)


def test_two_processes_with_exact_sums_grow_the_same_splats(out, other, flags):
    flags += " --steps 90 --distributed.exact-sum"
    Job("splat", out, flags, processes=2).succeed()
    torch.testing.assert_close(weights(out), weights(train("splat", other, flags)), rtol=0, atol=0)
    assert len(weights(out)["means"]) > 150


def test_check_finds_no_fault(flags):
    assert not [finding for finding in check(["splat", *flags.split()]) if finding.verdict == "FAULT"]


def test_exposure_of_each_photo_is_learnt(out, tmp_path):
    scene = write_blender_scene(tmp_path / "scene", on_grey=True)
    frames = json.loads((scene / "transforms_train.json").read_text())["frames"]
    gains = torch.linspace(0.6, 1, len(frames))[torch.randperm(len(frames), generator=torch.Generator().manual_seed(0))]
    for frame, gain in zip(frames, gains.tolist(), strict=True):
        path = scene / f"{frame['file_path']}.png"
        PIL.Image.open(path).point(lambda value, gain=gain: value * gain).save(path)
    (scene / "transforms_val.json").write_text((scene / "transforms_test.json").read_text())
    train("splat", out, f"{SMALL} --task.data {scene} --task.exposure")
    model, grey = load_model(out), torch.tensor([0.5, 0.5, 0.5, 0]).view(4, 1, 1)
    learnt = torch.stack([model.exposed(grey, photo)[:3].mean() for photo in range(len(frames))])
    assert torch.corrcoef(torch.stack([learnt, gains]))[0, 1] > 0.8


def test_undistorted_photo_is_that_of_a_pinhole_camera():
    pinhole = look_at(torch.tensor([1.6, 1.0, 1.0]), torch.zeros(3), torch.tensor([0.0, 0, 1]), 80, 60, fov_x=1.0)
    pinhole.T_world_camera[:3, 3] *= shapes.DISTANCE / math.hypot(1.6, 1, 1)
    lens = dataclasses.replace(pinhole, distortion=(0.9, 0, 0.02, 0, 0, 0, 0, 0))
    view, truth = undistorted(View(lens, shapes.render(lens))), shapes.render(pinhole)[..., 3].float()
    assert view.mask[30, 40]
    assert not view.mask[0, 0]
    assert not view.camera.has_lens
    assert (view.rgba[..., 3] - truth)[view.mask].abs().mean() < (shapes.render(lens)[..., 3] - truth).abs().mean() / 3


@pytest.mark.parametrize(("path", "size"), [("orbit", (48, 32)), ("cameras", (33, 21))])
def test_render_writes_a_video_of_any_size(trained, tmp_path, path, size):
    render(trained, tmp_path / "a.mp4", path, size=size, seconds=1, fps=12)
    with av.open(tmp_path / "a.mp4") as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]) / 255
    assert frames.shape == (12, size[1], size[0], 3)
    assert frames[:, 0, 0].min() > 0.9
    assert frames.min((1, 2, 3)).max() < 0.6
    assert np.abs(frames[0] - frames[6]).mean() > 0.01
    with pytest.raises(UserError, match="exists"):
        render(trained, tmp_path / "a.mp4")
    with pytest.raises(UserError, match="Known: colour, depth"):
        render(trained, tmp_path / "b.mp4", layer="normals")
    assert not (tmp_path / "b.mp4").exists()
