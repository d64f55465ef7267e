"""Where splats start, and which of them densification drops."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from accel_train.recipes.scenes.bounds import Bounds
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.views import View
from accel_train.recipes.splat import Splat
from accel_train.recipes.splat.data import Photo, undistorted
from accel_train.recipes.splat.densification import densify
from accel_train.recipes.splat.model import Splats
from accel_train.recipes.splat.start import empty_balls, first_points, round_splats

VIEW = View(Camera(torch.eye(4), 40, 30, 40, 40, 20, 15), torch.full((30, 40, 4), 255, dtype=torch.uint8))


def test_splats_start_at_the_distance_of_the_sparse_points_beside_them():
    torch.manual_seed(0)
    directions = VIEW.camera.rays()[1]
    sparse = directions * torch.where(directions[:, :1] < 0, 2, 5)
    points, _ = first_points([VIEW], sparse, Bounds([0, 0, 3], 1, is_bounded=False), count=2000)
    assert len(points) == 2000
    torch.testing.assert_close(points.norm(dim=1), torch.where(points[:, 0] < 0, 2.0, 5.0))


def test_splats_under_half_way_to_the_sparse_points_are_dropped():
    balls = empty_balls([VIEW], 4 * VIEW.camera.rays()[1])
    points = F.pad(torch.tensor([[0.5], [1.9], [2.1], [3], [4]]), (2, 0))
    model = Splats(round_splats(points, torch.zeros(5, 3), degree=0), [0, 0, 0], 1, photos=1, has_exposures=False)
    with torch.no_grad():
        densify(model, 3, balls)
    assert sorted(model.means[:, 2].tolist()) == pytest.approx([2.1, 3, 4])


def test_pruning_never_drops_every_splat():
    model = Splats(round_splats(torch.rand(5, 3), torch.zeros(5, 3), degree=0), [0, 0, 0], 1, 1, False)
    with torch.no_grad():
        model.opacity_logits.fill_(-20)
        densify(model, 5, torch.zeros(0, 4))
    assert len(model) == 5


def test_first_splats_are_never_as_many_as_the_photos():
    photos = len(Splat(downscale=12).build_data().train)
    assert Splat(downscale=12, budget=8 * photos).build_data().info["first_splats"] == photos + 1


def test_no_masked_colour_is_left_in_an_undistorted_photo():
    is_kept, lens = (torch.arange(40) < 30).expand(30, 40), (-0.2, 0, 0, 0, 0, 0, 0, 0)
    view = undistorted(
        View(dataclasses.replace(VIEW.camera, distortion=lens), VIEW.rgba * is_kept[..., None], mask=is_kept)
    )
    assert view.mask[:, :29].all()
    assert view.rgba[view.mask].min() > 240


def test_photo_has_the_name_of_its_file():
    assert Photo(0, dataclasses.replace(VIEW, name="left/0.png")).name == "left/0.png"
