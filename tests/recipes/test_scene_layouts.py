"""Cameras, masks and splits as each tool writes them. A ray is right if it meets the point that its pixel shows."""

import dataclasses
import json
import math
import re
import subprocess

import numpy as np
import PIL.Image
import pycolmap
import pytest
import torch
from launching import fit
from test_colmap import write_images, write_model
from test_radiance import write_blender_scene
from test_scenes import POSE, cameras, intrinsics, write_scene

from accel_train import UserError
from accel_train.recipes.radiance import Radiance
from accel_train.recipes.scenes.axes import doubt_axes
from accel_train.recipes.scenes.loading import load_scene
from accel_train.recipes.scenes.views import RayDataset

K = [[10, 0, 3], [0, 12, 2], [0, 0, 1]]
R_WORLD_CAMERA, POSITION = np.array([[0, 0, -1], [1, 0, 0], [0, -1, 0.0]]), np.array([3, 0.5, 0.25])


def pixel_centres(width, height):
    return torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).numpy() + 0.5


@pytest.mark.parametrize(
    ("top", "frame", "expected"),
    [
        ({}, {"K": K}, (10, 12, 3, 2)),
        ({"fl_x": 99, "fl_y": 99}, {"intrinsic_matrix": K}, (10, 12, 3, 2)),
        ({"fl_x": 99, "x_fov": math.degrees(2 * math.atan(0.4))}, {}, (10, 10, 4, 3)),  # Instant-NGP's precedence
        ({"fl_x": 99, "fl_y": 99}, {"camera_angle_x": 2 * math.atan(0.4)}, (10, 10, 4, 3)),
        ({"fl_x": 99, "fl_y": 12, "camera_model": "OPENCV"}, {"fl_x": 10}, (10, 12, 4, 3)),  # nerfstudio's
    ],
)
def test_keys_have_the_precedence_of_the_tool_that_writes_them(tmp_path, top, frame, expected):
    assert intrinsics(cameras(write_scene(tmp_path, top=top, frame=lambda _: frame))[0])[2:] == pytest.approx(expected)


@pytest.mark.parametrize(
    "keys",
    [
        {"latlong": True},
        {"rolling_shutter": [0, 0, 1, 0]},
        {"sk_x": 0.1},
        {"k4": 0.1},
        {"p1": 0.1, "is_fisheye": True},
        {"distortion_params": ["none"] * 6},
        {"white_transparent": True},
        {"transform_matrix_end": np.eye(4).tolist()},
        {"test_filenames": ["images/absent.png"]},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_key_that_cannot_be_honoured_is_refused_by_name(tmp_path, keys):
    with pytest.raises(UserError, match=next(iter(keys))):
        cameras(write_scene(tmp_path, top={"fl_x": 10} | keys))


@pytest.mark.parametrize(("focal", "k1", "k2"), [(36, -0.3, 0.1), (40, -0.45, 0.25), (30, 0.4, 0.1)])
def test_rays_behind_a_wide_lens_are_colmaps(tmp_path, focal, k1, k2):
    top = {"fl_x": focal, "camera_model": "OPENCV", "distortion_params": [k1, k2, 0, 0, 0.002, -0.001]}
    camera = cameras(write_scene(tmp_path, top=top, size=(80, 60)))[0]
    theirs = pycolmap.Camera(model="OPENCV", width=80, height=60, params=[focal, focal, 40, 30, k1, k2, 0.002, -0.001])
    seen = theirs.img_from_cam((camera.rays()[1] @ camera.T_world_camera[:3, :3]).double().numpy())
    assert np.abs(seen - pixel_centres(80, 60)).max() < 0.01


def test_cameras_far_from_the_origin_keep_their_millimetres(tmp_path):
    places = np.array([[500_000.001 + n, 5_400_000.002 + 0.003 * n, 300] for n in range(3)])
    poses = [np.column_stack([np.array(POSE)[:3, :3], place]).tolist() for place in places]
    scene = load_scene(write_scene(tmp_path, frame=lambda n: {"transform_matrix": poses[n]}), 1, 0)
    found = np.array([view.camera.position.tolist() for view in scene.train]) + scene.origin
    assert np.abs(found - places).max() < 1e-5


def test_scene_that_has_only_its_shrunk_images(tmp_path):
    write_scene(tmp_path, top={"fl_x": 40, "w": 32, "h": 24})
    (tmp_path / "images").rename(tmp_path / "images_4")
    assert intrinsics(cameras(tmp_path, downscale=4)[0]) == pytest.approx((8, 6, 10, 10, 4, 3))


def test_deep_nesting_is_refused(tmp_path):
    (tmp_path / "transforms.json").write_text("[" * 100_000)
    with pytest.raises(UserError, match="nested too deeply"):
        cameras(tmp_path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n\n", "\n").encode(),
        lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"),
        lambda text: text.replace(" 0.8 ", "\t0.8  ").rstrip().encode(),
    ],
)
def test_colmap_text_as_editors_leave_it_reads_like_its_binary_twin(tmp_path, edit):
    for kind, name in {"text": "my photo ({}).png", "binary": "{}.png"}.items():
        write_model(tmp_path / kind / "sparse", name=name)
        write_images(tmp_path / kind / "images", name=name)
    pycolmap.Reconstruction(tmp_path / "binary" / "sparse").write_binary(tmp_path / "binary" / "sparse")
    path = tmp_path / "text" / "sparse" / "images.txt"
    path.write_bytes(edit(path.read_text()))
    text, binary = ([camera.rays() for camera in cameras(tmp_path / kind)] for kind in ("text", "binary"))
    assert len(text) == 4
    torch.testing.assert_close(text, binary)


@pytest.mark.parametrize(
    ("name", "image", "rgba"),
    [
        ("a.tif", PIL.Image.new("F", (8, 6), 0.5), [128, 128, 128, 255]),
        ("a.tif", PIL.Image.new("I;16B", (8, 6), 0x4040), [64, 64, 64, 255]),
        ("a.tif", PIL.Image.new("CMYK", (8, 6), (0, 255, 255, 0)), [255, 0, 0, 255]),
        ("a.tif", PIL.Image.new("LAB", (8, 6), (255, 128, 128)), pytest.approx([255] * 4, abs=2)),
        ("a.png", PIL.Image.new("LA", (8, 6), (255, 51)), [255, 255, 255, 51]),
        ("a.png", PIL.Image.new("1", (8, 6), 1), [255, 255, 255, 255]),
        ("a.png", PIL.Image.new("RGB", (8, 6), (0, 51, 255)).convert("P"), [0, 51, 255, 255]),
    ],
)
def test_image_of_any_mode_has_its_colour(tmp_path, name, image, rgba):
    write_scene(tmp_path, frame=lambda n: {} if n else {"file_path": name})
    image.save(tmp_path / name)
    assert load_scene(tmp_path, 1, 0).train[0].rgba[0, 0].tolist() == rgba


def assert_sees(camera, projection, first_pixel):
    origins, directions = camera.rays()
    seen = np.column_stack([origins + 2 * directions, np.ones(len(origins))]) @ projection.T
    assert np.abs(seen[:, :2] / seen[:, 2:] + 0.5 - first_pixel - pixel_centres(8, 6)).max() < 1e-3
    assert directions[:, 0].max() < 0


def test_llff_has_its_axes_down_right_and_back(tmp_path):
    right, down, forward = R_WORLD_CAMERA.T
    row = [*np.column_stack([down, right, -forward, POSITION, [12, 16, 20]]).flatten(), 1, 9]
    np.save(tmp_path / "poses_bounds.npy", [row] * 3)
    write_images(tmp_path / "images_2", 3, (8, 6))
    extrinsics = R_WORLD_CAMERA.T @ np.column_stack([np.eye(3), -POSITION])
    assert_sees(cameras(tmp_path)[0], np.array([[10, 0, 4], [0, 10, 3], [0, 0, 1]]) @ extrinsics, first_pixel=0.5)
    write_images(tmp_path / "images_2", 4, (8, 6))
    with pytest.raises(UserError, match=r"3 poses, and .* has 4 images"):
        cameras(tmp_path)


def test_dtu_has_projections_of_any_scale_a_sphere_and_outlines(tmp_path):
    projection = -2.5 * np.array(K) @ R_WORLD_CAMERA.T @ np.column_stack([np.eye(3), -POSITION])
    sphere = np.array([[2, 0, 0, 1], [0, 2, 0, 2], [0, 0, 2, 3], [0, 0, 0, 1]])
    matrices = {f"world_mat_{n}": np.vstack([projection, [0, 0, 0, 1]]) for n in range(3)}
    np.savez(tmp_path / "cameras_sphere.npz", scale_mat_0=sphere, **matrices)
    for folder in ("image", "mask"):
        write_images(tmp_path / folder, 3, (8, 6), name="{}.png")
    scene = load_scene(tmp_path, 1, 0)
    assert_sees(scene.train[0].camera, projection, first_pixel=0)
    assert scene.region == [1, 2, 3, 2]
    assert scene.train[0].rgba[..., 3].max() == 0


def test_pickled_poses_are_not_loaded(tmp_path):
    np.save(tmp_path / "poses_bounds.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(UserError, match="plain arrays"):
        cameras(tmp_path)


@pytest.mark.parametrize("name", ["masks/0.png.png", "masks/0.jpg", "elsewhere/left.png"])
def test_mask_leaves_pixels_out_or_cuts_them_out(tmp_path, name):
    write_scene(tmp_path, frame=lambda n: {"mask_path": name} if n == 0 and "left" in name else {})
    (tmp_path / name).parent.mkdir()
    PIL.Image.fromarray(np.tile(np.repeat(np.uint8([255, 0]), 4), (6, 1))).save(tmp_path / name, quality=100)
    counts = {use: len(RayDataset(load_scene(tmp_path, 1, 0, masks=use).train)) for use in ("auto", "cut-out", "off")}
    assert counts == {"auto": 24 + 96, "cut-out": 144, "off": 144}
    assert load_scene(tmp_path, 1, 0, masks="cut-out").train[0].rgba[0, :, 3].tolist() == [255] * 4 + [0] * 4


def test_every_eighth_view_by_name_is_a_test_view(tmp_path):
    write_scene(tmp_path, count=10, frame=lambda n: {"fl_x": 10 + n})
    assert [view.camera.fx for view in load_scene(tmp_path, 1, 0, test_every=8).test] == [10, 18]


def test_region_comes_from_the_flag_or_from_neuralangelos_keys(tmp_path):
    path = write_blender_scene(tmp_path) / "transforms_train.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sphere_center": [0.1, 0, 0], "sphere_radius": 0.7}))
    for region, expected in {None: ([0.1, 0, 0], 0.7), (0, 0.2, 0, 2): ([0, 0.2, 0], 2)}.items():
        bounds = Radiance(data=tmp_path, region=region).read_scene()[1]["bounds"]
        assert (bounds.center, bounds.radius) == expected


def flip_axes(folder):
    for path in folder.glob("transforms*.json"):
        content = json.loads(path.read_text())
        for frame in content["frames"]:
            frame["transform_matrix"] = (np.array(frame["transform_matrix"]) * [1, -1, -1, 1]).tolist()
        path.write_text(json.dumps(content))
    return folder


def poses_of(task):
    scene = task.read_scene()[0]
    return torch.stack([view.camera.T_world_camera for view in (*scene.train, *scene.val, *scene.test)])


def test_poses_with_the_other_axes_are_refused_until_the_user_says_which_they_have(tmp_path, out):
    (folder := tmp_path / "my scene").mkdir()
    true = poses_of(task := Radiance(data=write_blender_scene(folder)))
    flip_axes(folder)
    with pytest.raises(UserError, match="other axis convention") as refusal:
        fit(task, out, steps=1)
    to_flip, to_keep = re.findall("`(.*?)`", str(refusal.value))
    subprocess.run(to_flip, shell=True, check=True)
    assert torch.equal(poses_of(task), true)
    subprocess.run(to_keep, shell=True, check=True)
    assert torch.equal(poses_of(task), true * torch.tensor([1, -1, -1, 1]))
    (folder / "camera-axes.txt").write_text("opencv")
    with pytest.raises(UserError, match="standard or flipped"):
        task.read_scene()


def test_stored_weights_go_on_with_flipped_poses_only_if_they_began_on_them(tmp_path):
    task = Radiance(data=write_blender_scene(tmp_path))
    sound = [pose.tolist() for pose in task.read_scene()[1]["cameras"]]
    flip_axes(tmp_path)
    task.data_info = {"cameras": (torch.tensor(sound) * torch.tensor([1, -1, -1, 1])).tolist()}
    assert [pose.tolist() for pose in task.read_scene()[1]["cameras"]] == task.data_info["cameras"]
    task.data_info = {"cameras": sound}
    with pytest.raises(UserError, match="other axis convention"):
        task.read_scene()


def test_cameras_that_face_the_points_they_see_are_not_doubted(tmp_path):
    views = load_scene(flip_axes(write_blender_scene(tmp_path)), 1, 0).train
    for depth, is_doubted in {2: False, -2: True}.items():
        points = [view.camera.position + depth * view.camera.T_world_camera[:3, 2] for view in views]
        seeing = [dataclasses.replace(view, points=point[None]) for view, point in zip(views, points, strict=True)]
        assert bool(doubt_axes(tmp_path, seeing)) == is_doubted


@pytest.mark.parametrize("keys", [{"ply_file_path": "absent.ply"}, {"test_filenames": ["images/0.png"]}], ids=str)
def test_key_whose_files_are_all_missing_is_refused(tmp_path, keys):
    write_scene(tmp_path, count=5, top={"fl_x": 10} | keys)
    (tmp_path / "images" / "0.png").unlink()
    with pytest.raises(UserError, match=f"{next(iter(keys))}.*take that key out"):
        Radiance(data=tmp_path).read_scene()


@pytest.mark.parametrize(
    ("keys", "model", "lens"),
    [
        ({"camera_model": "OPENCV_FISHEYE"}, "OPENCV_FISHEYE", "k1 k2 k3 k4"),
        ({"is_fisheye": True}, "OPENCV_FISHEYE", "k1 k2 k3 k4"),
        ({"camera_model": "FULL_OPENCV"}, "FULL_OPENCV", "k1 k2 p1 p2 k3 k4 k5 k6"),
        ({}, "FULL_OPENCV", "k1 k2 p1 p2 k3 k4 k5 k6"),
    ],
)
def test_rays_behind_a_fisheye_or_a_rational_lens_are_colmaps(tmp_path, keys, model, lens):
    values = dict(zip(lens.split(), [-0.1, 0.02, 0.003, -0.002, 0.01, 0.03, 0.01, 0.02], strict=False))
    camera = cameras(write_scene(tmp_path, top={"fl_x": 30} | keys | values, size=(40, 30)))[0]
    theirs = pycolmap.Camera(model=model, width=40, height=30, params=[30, 30, 20, 15, *values.values()])
    seen = theirs.img_from_cam((camera.rays()[1] @ camera.T_world_camera[:3, :3]).double().numpy())
    assert np.abs(seen - pixel_centres(40, 30)).max() < 0.01


LEFT_HALF = np.tile(np.repeat([True, False], 4), (6, 1))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [("masks/0.png", LEFT_HALF * np.uint16(3)), ("images/dynamic_mask_0.png", ~LEFT_HALF * np.uint8(255))],
    ids=["labels-of-16-bits", "instant-ngp"],
)
def test_other_kinds_of_mask_keep_the_same_pixels(tmp_path, name, pixels):
    (write_scene(tmp_path) / name).parent.mkdir(exist_ok=True)
    PIL.Image.fromarray(pixels).save(tmp_path / name)
    assert load_scene(tmp_path, 1, 0).train[0].mask.tolist() == LEFT_HALF.tolist()


def test_listed_mask_may_have_only_a_shrunk_copy_but_must_exist(tmp_path):
    write_scene(tmp_path, frame=lambda n: {} if n else {"mask_path": "outlines/a.png"})
    with pytest.raises(UserError, match=r"frame 0: .* outlines/a\.png, does not exist"):
        load_scene(tmp_path, 2, 0)
    (tmp_path / "outlines_2").mkdir()
    PIL.Image.fromarray(LEFT_HALF[::2, ::2]).save(tmp_path / "outlines_2" / "a.png")
    assert load_scene(tmp_path, 2, 0).train[0].mask.tolist() == LEFT_HALF[::2, ::2].tolist()


def test_scene_may_be_given_as_its_file_and_a_folder_above_it_gets_a_hint(tmp_path):
    (folder := tmp_path / "garden").mkdir()
    write_scene(folder, count=4, name="transforms_mine.json")
    assert len(cameras(folder / "transforms_mine.json")) == 4
    with pytest.raises(UserError, match=r"Did you mean .*garden\?"):
        cameras(tmp_path)
