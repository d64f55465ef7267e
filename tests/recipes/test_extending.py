"""What docs/recipes/extending.md promises a subclass."""

import csv
import dataclasses
import math

import PIL.Image
import pytest
import torch
from launching import ROOT, Job, assert_same_run, fit, train, weights
from test_radiance import write_blender_scene
from torch import nn

from accel_train import UserError, load_model
from accel_train.recipes.radiance import Radiance
from accel_train.recipes.scenes import shapes
from accel_train.recipes.scenes.hash_grid import HashGrid
from accel_train.recipes.scenes.views import RayDataset, View
from accel_train.recipes.splat import Splat

SPLATS, RADIANCE = (f"{ROOT}/docs/examples/refined_{name}.py" for name in ("splats", "radiance"))
SMALL = "--task.downscale 3 --task.turntable-frames 0 --eval.samples 1"


def test_splat_example_keeps_the_promises(out, other, tmp_path):
    flags = (
        f"{SMALL} --steps 50 --task.densify-every 40 --task.align-steps 2 --micro-batch-size 1 --distributed.exact-sum"
    )
    train(SPLATS, out, flags, stop_at=23)
    assert_same_run(train(SPLATS, out, flags), train(SPLATS, other, flags))
    Job(SPLATS, tmp_path / "two", flags, processes=2).succeed()
    torch.testing.assert_close(weights(tmp_path / "two"), weights(out), rtol=0, atol=0)
    found = weights(out)
    assert len(found["features"]) == len(found["means"]) > 200
    assert found["poses"].abs().amax(1).min() > 0
    train(SPLATS, tmp_path / "imported", f"{SMALL} --steps 1 --task.align-steps 0 --init-from {out}/splats.ply")


def test_radiance_example_moves_every_camera(out):
    assert weights(train(RADIANCE, out, f"{SMALL} --steps 3 --batch-size 1024"))["poses"].abs().amax(1).min() > 0


@dataclasses.dataclass
class Tagged(Splat):
    """A parameter and a buffer that both hold each splat's constant colour."""

    def build_model(self):
        model = super().build_model()
        model.tags = nn.Parameter(model.colors.detach().clone())
        model.register_buffer("marks", model.colors.detach().clone())
        return model


def test_rows_of_the_users_follow_their_splats(out):
    task = Tagged(downscale=3, turntable_frames=0, densify_every=40)
    found = weights(fit(task, out, steps=50, freeze=["colors"], optim={"groups": {"tags": {"lr_scale": 0}}}))
    assert len(found["colors"]) > 200
    assert found["tags"].equal(found["colors"])
    assert found["marks"].equal(found["colors"])


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    task = Radiance(downscale=3, resolution=32, turntable_frames=0)
    return load_model(fit(task, tmp_path_factory.mktemp("field"), steps=50, batch_size=512))


@pytest.mark.parametrize("layer", ["rgb", "depth"])
def test_gradient_of_a_radiance_camera_is_that_of_finite_differences(field, layer):
    camera = field.orbit.camera(turn=0.25, size=48)

    def seen(numbers):
        moved = dataclasses.replace(camera.moved(numbers[:6]), fx=camera.fx * (1 + numbers[6]))
        rendering = field.render(moved)
        return rendering.rgb if layer == "rgb" else rendering.depth * rendering.opacity

    truth = seen(torch.tensor([0.02, -0.02, 0.02, 0.03, 0.03, -0.03, 0.02]))
    assert not truth.requires_grad
    ends = [[(seen(sign * step) - truth).square().mean() for sign in (1, -1)] for step in 0.003 * torch.eye(7)]
    expected, numbers = torch.tensor([(up - down) / 0.006 for up, down in ends]), torch.zeros(7, requires_grad=True)
    [found] = torch.autograd.grad((seen(numbers) - truth).square().mean(), numbers)
    assert (found - expected).norm() < 0.15 * expected.norm()


def blank_view(camera):
    return View(camera, torch.zeros(camera.height, camera.width, 4, dtype=torch.uint8))


@pytest.mark.parametrize("factor", [1, 0.6, 1.6])
def test_sparse_points_cost_a_radiance_field_the_more_the_further_they_are_from_its_surface(field, factor):
    camera = field.orbit.camera(turn=0.25, size=24)
    seen, (origins, directions) = field.render(camera), camera.rays()
    is_solid = seen.opacity.flatten() > 0.95
    points = origins + factor * seen.depth.view(-1, 1) * directions
    task, rays = Radiance(), RayDataset([blank_view(camera)]).__getitems__(range(256))
    task.sightings = torch.stack([origins, points], dim=1)[is_solid]
    assert task.losses(field, rays, None)["sparse_depth"].item() == pytest.approx(abs(math.log(factor)), abs=0.1)


def test_outputs_of_a_scene_are_its_renderings(field):
    views = [blank_view(field.orbit.camera(turn=turn, size=12)) for turn in (0, 0.25)]
    outputs, second = Radiance().predict_outputs(field, views), field.render(views[1].camera)
    found = {name: values[1] for name, values in outputs.items()}
    torch.testing.assert_close(found, {"rgb": second.rgb, "depth": second.depth, "opacity": second.opacity})


def test_hash_grid_gives_points_the_gradient_of_finite_differences():
    torch.manual_seed(0)
    grid, points = HashGrid([4], 2, 10), (torch.randint(4, (20, 3)) / 2 - 0.8).requires_grad_()
    nn.init.normal_(grid.tables[0])
    expected = torch.stack([(grid(points + h) - grid(points - h)).sum(1) / 0.02 for h in 0.01 * torch.eye(3)], dim=1)
    torch.testing.assert_close(torch.autograd.grad(grid(points).sum(), points)[0], expected, atol=1e-3, rtol=0)


def test_rays_know_their_photo_and_move_as_its_camera_does():
    views, corrections = shapes.built_in_scene(downscale=12).train, torch.randn(40, 6) / 10
    rays = RayDataset(views).__getitems__(range(3 * 64, 4 * 64))
    assert rays.numbers.eq(3).all()
    moved = rays.moved(corrections)
    torch.testing.assert_close((moved.origins, moved.directions), views[3].camera.moved(corrections[3]).rays())
    with pytest.raises(UserError, match="distortion gets no gradient"):
        dataclasses.replace(views[0].camera, distortion=torch.zeros(8, requires_grad=True))


@pytest.mark.parametrize("recipe", ["splat", "radiance"])
def test_evaluation_saves_renders_and_rows_under_the_photos_names(out, tmp_path, recipe):
    scene = write_blender_scene(tmp_path / "scene")
    train(recipe, out, f"--task.data {scene} --task.turntable-frames 0 --steps 2")
    train(recipe, out, "--eval-only --eval.save-metrics")
    for row in list(csv.DictReader((out / "eval" / "samples" / "test.csv").open()))[:2]:
        photo = PIL.Image.open(
            next(path for path in scene.rglob(row["name"]) if "test" in str(path.relative_to(scene)))
        )
        truth = PIL.Image.alpha_composite(PIL.Image.new("RGBA", photo.size, "white"), photo).convert("RGB")
        pair = [
            torch.tensor(list(image.tobytes())) / 255
            for image in (truth, PIL.Image.open(out / "eval/renders/test" / row["name"]))
        ]
        assert -10 * (pair[0] - pair[1]).square().mean().log10() == pytest.approx(float(row["psnr"]), abs=0.1)
