import dataclasses
import math

import pytest
import torch
from launching import ROOT, free_port, train

from accel_train import UserError
from accel_train.commands.render import render
from accel_train.commands.view import _status
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.viewing.paths import along
from accel_train.viewing.scenes import framed, load_scene, render_layers, viewpoints_of
from accel_train.viewing.viewer import Viewer

LIT = f"{ROOT}/tests/growing_tasks.py:Lit"
ORBIT = Orbit([0.0, 0, 0], [0.0, 0, 1], [3.0, 0, 0], 2 * math.pi, 1, 1).viewpoints()


def azimuths(viewpoints):
    return torch.tensor([math.atan2(*viewpoint.T_world_camera[[1, 0], 3]) % (2 * math.pi) for viewpoint in viewpoints])


def test_orbit_has_an_even_pace_and_loops():
    path = along(ORBIT, 50)
    torch.testing.assert_close(azimuths(path)[1:], torch.arange(1, 50) * 2 * math.pi / 50, atol=1e-3, rtol=0)
    for pose in (viewpoint.T_world_camera for viewpoint in path):
        torch.testing.assert_close(pose[:3, 3] + 3 * pose[:3, 2], torch.zeros(3), atol=0.01, rtol=0)


def test_cameras_that_jump_about_are_put_in_order():
    shuffled = [ORBIT[number] for number in (1, 25, 5, 29, 13, 21, 9, 17)]
    assert (azimuths(along(shuffled, 20)).diff() > 0).all()


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("radiance", "--task.downscale 6 --task.turntable-frames 0"),
        ("surface", "--task.downscale 6 --task.mesh-resolution 16"),
        ("sdf", "--task.mesh-resolution 16"),
    ],
)
def test_recipe_renders_from_its_checkpoint_at_any_size(out, recipe, flags):
    scene = load_scene(train(recipe, out, f"{flags} --batch-size 64", stop_at=1), None)
    layers = render_layers(*scene, dataclasses.replace(viewpoints_of(*scene)["orbit"][0], width=14, height=9))
    assert "depth" in layers
    assert {layer.shape for layer in layers.values()} == {(9, 14, 3)}


def test_what_cannot_be_viewed_is_refused_with_the_fix(out, other):
    with pytest.raises(UserError, match="Regression has no scene to look at"):
        train("Regression", out, "--view")
    with pytest.raises(UserError, match="port must be from 1 to 65535"):
        train(LIT, other, "--view --viewer.port 70000")
    with pytest.raises(UserError, match=r"never chooses code to run. Add --task \S*growing_tasks.py:Lit"):
        render(train(LIT, out, "--steps 1"))


def test_portrait_picture_shows_all_that_the_square_one_does():
    square = ORBIT[0]
    tall, wide = framed(square, 90, 160), framed(square, 160, 90)
    assert tall.width / tall.focal_length == pytest.approx(square.width / square.focal_length)
    assert wide.fov_y == pytest.approx(square.fov_y)


def test_video_of_a_checkpoint_goes_into_the_run_folder(out):
    train(LIT, out, "--steps 2")
    render(out / "checkpoints" / "step-00000002", seconds=1, fps=2, task=LIT)
    assert [path.relative_to(out).as_posix() for path in out.rglob("*.mp4")] == ["orbit-step-00000002.mp4"]


def test_status_of_a_single_file_says_nothing_of_a_run(out, tmp_path):
    assert _status(train(LIT, out, "--steps 2") / "model.safetensors") == "Step 2"
    (ply := tmp_path / "point_cloud.ply").write_text("ply\n")
    assert _status(ply) == "point_cloud.ply"


def test_page_is_told_when_the_run_fails(out, monkeypatch):
    said = []
    monkeypatch.setattr(Viewer, "say_goodbye", lambda _, status: said.append(status))
    monkeypatch.setenv("FAULT", "step 2 raise")
    with pytest.raises(ZeroDivisionError):
        train(LIT, out, f"--view --viewer.port {free_port()} --checkpoint.never")
    assert said == ["Failed after step 2, not saved: see the terminal"]
