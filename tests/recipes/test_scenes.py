import json
import math

import numpy as np
import PIL.Image
import pytest
import torch

from accel_train import UserError
from accel_train.recipes.scenes import shapes, volume
from accel_train.recipes.scenes.bounds import find_bounds
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.interpolation import CORNERS, blend, corner_weights
from accel_train.recipes.scenes.loading import load_scene
from accel_train.recipes.scenes.quality import psnr, ssim
from accel_train.recipes.scenes.views import RayDataset, View

POSE = [[0, 0, 1, 3], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]  # at x = 3, looking at the origin, z up


def write_scene(folder, count=3, name="transforms.json", top=None, frame=None, size=(8, 6), mode="RGB"):
    (folder / "images").mkdir(exist_ok=True)
    for number in range(count):
        PIL.Image.new(mode, size, "red").save(folder / "images" / f"{number}.png")
    frames = [
        {"file_path": f"images/{n}.png", "transform_matrix": POSE} | (frame(n) if frame else {}) for n in range(count)
    ]
    (folder / name).write_text(json.dumps({"frames": frames} | ({"fl_x": 10} if top is None else top)))
    return folder


def cameras(folder, downscale=1):
    return [view.camera for view in load_scene(folder, downscale, val_views=0).train]


def intrinsics(camera):
    return camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy


@pytest.mark.parametrize(
    "top",
    [
        {"camera_angle_x": 2 * math.atan(0.4)},
        {"camera_angle_y": 2 * math.atan(0.3)},
        {"fl_x": 10, "fl_y": 10, "cx": 4, "cy": 3, "w": 8, "h": 6, "camera_model": "OPENCV"},
        {"fl_x": "40", "cx": 16, "cy": 12, "w": 32.0, "h": 24.0, "camera_angle_x": 1},  # images smaller than stated
    ],
)
def test_each_way_to_state_a_camera_gives_the_same_rays(tmp_path, top):
    camera = cameras(write_scene(tmp_path, top=top))[0]
    assert intrinsics(camera) == pytest.approx((8, 6, 10, 10, 4, 3))
    origins, directions = camera.rays()
    top_left = torch.tensor([-1, -0.35, 0.25])
    torch.testing.assert_close(directions[0], top_left / top_left.norm())
    assert origins[0].tolist() == [3, 0, 0]
    assert intrinsics(cameras(tmp_path, downscale=2)[0]) == pytest.approx((4, 3, 5, 5, 2, 1.5))


def test_frames_may_have_cameras_and_sizes_of_their_own(tmp_path):
    write_scene(tmp_path, frame=lambda n: {"fl_x": 20 + n} if n else {})
    PIL.Image.new("L", (4, 4), 7).save(tmp_path / "images" / "2.png")
    views = load_scene(tmp_path, 1, 0).train
    assert [view.camera.fx for view in views] == [10, 21, 22]
    rays = RayDataset(views).__getitems__([47, 48, 111])
    assert (rays.rgba * 255).round().tolist() == [[255, 0, 0, 255], [255, 0, 0, 255], [7, 7, 7, 255]]
    torch.testing.assert_close(rays.directions[2], views[2].camera.rays()[1][-1])


@pytest.mark.parametrize("listed", ["./images/{}", "images\\{}.png", "images/{}.PNG", "C:\\scan\\images\\{}.png"])
def test_paths_as_tools_write_them(tmp_path, listed):
    assert len(cameras(write_scene(tmp_path, frame=lambda n: {"file_path": listed.format(n)}))) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    path = write_scene(tmp_path) / "transforms.json"
    path.write_bytes(path.read_text().replace("{", '{"by": "é",\r\n', 1).encode(encoding))
    assert len(cameras(tmp_path)) == 3


def test_missing_frames_are_counted_in_a_warning(tmp_path, caplog):
    write_scene(tmp_path, count=5)
    (tmp_path / "images" / "1.png").unlink(), (tmp_path / "images" / "3.png").unlink()
    assert len(cameras(tmp_path)) == 3
    assert "2 of the 5 frames" in caplog.text


def test_splits_come_from_files_or_lists_or_are_held_out(tmp_path):
    write_scene(tmp_path, count=17, frame=lambda n: {"fl_x": n + 1})
    scene = load_scene(tmp_path, 1, val_views=4)
    assert [view.camera.fx for view in scene.val] == [5, 13]
    assert len(scene.train) == 15
    write_scene(
        tmp_path, count=5, top={"fl_x": 1, "val_filenames": ["images/0.png"], "test_filenames": ["images/1.png"]}
    )
    assert [len(views) for views in list(vars(load_scene(tmp_path, 1, 4)).values())[:3]] == [3, 1, 1]
    for split, count in (("train", 4), ("val", 2), ("test", 3)):
        write_scene(tmp_path, count, f"transforms_{split}.json")
    assert [len(views) for views in list(vars(load_scene(tmp_path, 1, 4)).values())[:3]] == [4, 2, 3]


def test_shrinking_does_not_bleed_hidden_colour_and_16_bits_are_scaled(tmp_path):
    write_scene(tmp_path, size=(2, 2))
    PIL.Image.fromarray(np.array([[[255, 0, 0, 255], [0, 255, 0, 0]]] * 2, np.uint8)).save(
        tmp_path / "images" / "0.png"
    )
    PIL.Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "images" / "1.png")
    first, second, _ = load_scene(tmp_path, 2, 0).train
    assert first.rgba.tolist() == [[[255, 0, 0, 128]]]
    assert second.rgba.tolist() == [[[128, 128, 128, 255]]]


def test_exif_turn_applies_only_where_the_stated_shape_calls_for_it(tmp_path):
    for stated in ((8, 6), (6, 8)):
        write_scene(tmp_path, top={"fl_x": 10, "w": stated[0], "h": stated[1]})
        exif = PIL.Image.Exif()
        exif[0x0112] = 6
        for path in (tmp_path / "images").iterdir():
            PIL.Image.new("RGB", (8, 6)).save(path, exif=exif)
        assert load_scene(tmp_path, 1, 0).train[0].rgba.shape == (stated[1], stated[0], 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": {}}, "no focal length"),
        ({"top": {"camera_angle_x": 40}}, "radians"),
        ({"top": {"fl_x": "wide"}}, '"fl_x" must be a number'),
        ({"top": {"fl_x": 9, "w": 6, "h": 8}}, "another shape"),
        ({"top": {"fl_x": 9, "cx": 16, "cy": 12}}, 'add the full size as "w"'),
        ({"top": {"fl_x": 9, "camera_model": "EQUIRECTANGULAR"}}, "EQUIRECTANGULAR is not supported"),
        ({"frame": lambda n: {"transform_matrix": [[math.nan] * 4] * 4}}, "frame 0.*transform_matrix"),
        ({"frame": lambda n: {"file_path": "elsewhere/a.png"}}, "None of the 3 images"),
        ({"count": 0}, "lists no frames"),
        ({"count": 1}, "at least two"),
        ({"name": "other.json"}, "holds neither"),
    ],
)
def test_scene_that_cannot_be_read_says_why(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        cameras(write_scene(tmp_path, **options))


@pytest.mark.parametrize("keep", [0, 20, 50])
def test_unreadable_image_is_named(tmp_path, keep):
    path = write_scene(tmp_path) / "images" / "1.png"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UserError, match=r"Cannot read the image .*1\.png"):
        cameras(tmp_path)


@pytest.mark.parametrize("is_fisheye", [False, True])
def test_rays_undo_opencvs_distortion(is_fisheye):
    k1, k2, p1, p2 = -0.2, 0.05, 0.004, -0.003
    camera = Camera(torch.eye(4), 40, 30, 36, 38, 21, 14, (k1, k2, p1, p2, 0, 0, 0, 0), is_fisheye)
    directions = camera.rays()[1]
    x, y = (directions[:, :2] / directions[:, 2:]).T
    r = torch.hypot(x, y)
    if is_fisheye:
        t = r.atan()
        seen = torch.stack([x, y]) / r * t * (1 + k1 * t**2 + k2 * t**4 + p1 * t**6 + p2 * t**8)
    else:
        seen = torch.stack([x, y]) * (1 + k1 * r**2 + k2 * r**4)
        seen += torch.stack([2 * p1 * x * y + p2 * (r**2 + 2 * x**2), p1 * (r**2 + 2 * y**2) + 2 * p2 * x * y])
    centres = torch.cartesian_prod(torch.arange(30), torch.arange(40)).flip(1) + 0.5
    torch.testing.assert_close(seen.T * torch.tensor([36, 38]) + torch.tensor([21, 14]), centres, atol=1e-3, rtol=0)
    torch.testing.assert_close(camera.project(directions * 3)[0], centres, atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_cut_out", [True, False])
def test_bounds_hold_the_subject_at_any_scale_and_offset(is_cut_out):
    offset, views = torch.tensor([500.0, -20, 7]), []
    for view in shapes.built_in_scene(downscale=2).train:
        view.camera.T_world_camera[:3, 3] = view.camera.position * 40 + offset
        views.append(View(view.camera, view.rgba if is_cut_out else torch.full_like(view.rgba, 255)))
    bounds = find_bounds(views)
    assert bounds.is_bounded == is_cut_out
    assert 0.98 < bounds.radius / 40 < 1.3
    points = torch.rand(100_000, 3, generator=torch.Generator().manual_seed(0)) * 2.4 - 1.2
    inside = points[shapes.signed_distance(points) < 0] * 40 + offset
    assert (inside - torch.tensor(bounds.center)).abs().max() < bounds.radius


def test_packed_rendering_equals_a_loop_over_rays():
    torch.manual_seed(0)
    counts = [3, 0, 1, 9, 0]
    rays, depths, places = (
        torch.arange(5).repeat_interleave(torch.tensor(counts)),
        torch.rand(13) * 2,
        torch.arange(13.0),
    )
    alphas = [1 - (-part).exp() for part in depths.split(counts)]
    expected = [alpha * torch.cat([torch.ones(1), 1 - alpha]).cumprod(0)[:-1] for alpha in alphas]
    weights = volume.sample_weights(depths, rays, 5)
    torch.testing.assert_close(weights, torch.cat(expected))
    torch.testing.assert_close(volume.sum_before_by_doubling(depths, rays), volume.sum_before(depths, rays, 5))
    pairs = sum(
        (w[:, None] * w * (t[:, None] - t).abs()).sum() for w, t in zip(expected, places.split(counts), strict=True)
    )
    torch.testing.assert_close(volume.distortion(weights, places, rays, 5), pairs)


@pytest.mark.parametrize("channels", [1, 3])
def test_interpolation_and_its_gradient_equal_grid_sample(channels):
    table, points = torch.randn(27, channels, requires_grad=True), torch.rand(50, 3) * 2
    rows = ((points.long()[:, None] + CORNERS) * torch.tensor([9, 3, 1])).sum(2)
    ours = blend(table, rows, corner_weights(points.frac()))
    grid = (points.flip(1) - 1).view(1, -1, 1, 1, 3)
    theirs = (
        torch.nn.functional.grid_sample(table.T.view(1, channels, 3, 3, 3), grid, align_corners=True)
        .view(channels, -1)
        .T
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(values.square().sum(), table) for values in (ours, theirs)))


def test_psnr_and_ssim_equal_scikit_images():
    metrics = pytest.importorskip("skimage.metrics")
    truth = torch.rand(30, 40, 3).cumsum(1) / 40
    seen = (truth + 0.05 * torch.randn_like(truth)).clamp(0, 1)
    options = {"data_range": 1, "channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}
    assert ssim(seen, truth).item() == pytest.approx(
        metrics.structural_similarity(seen.numpy(), truth.numpy(), **options), abs=1e-4
    )
    expected = metrics.peak_signal_noise_ratio(truth.numpy(), seen.numpy(), data_range=1)
    assert psnr((seen - truth).square().mean()).item() == pytest.approx(expected)


def test_ssim_passes_over_masked_pixels():
    truth, mask = torch.rand(30, 40, 3), (torch.arange(40) < 20).expand(30, 40)
    assert ssim(truth.where(mask[..., None], 0), truth, mask).item() == pytest.approx(1)
    assert ssim(truth.where(~mask[..., None], 0), truth, mask).item() < 0.2


def test_interpolation_in_a_frozen_table_gives_the_weights_their_gradient():
    table, rows, weights = torch.randn(5, 3), torch.randint(5, (4, 8)), torch.rand(4, 8, requires_grad=True)
    blend(table, rows, weights).sum().backward()
    torch.testing.assert_close(weights.grad, table[rows].sum(2))
