import numpy as np
import PIL.Image
import pycolmap
import pytest
import torch

from accel_train import UserError
from accel_train.recipes.scenes import shapes
from accel_train.recipes.scenes.bounds import find_bounds
from accel_train.recipes.scenes.loading import load_scene
from accel_train.recipes.scenes.views import View

MODELS = {
    "SIMPLE_PINHOLE": "30 16 12",
    "PINHOLE": "30 31 17 11",
    "SIMPLE_RADIAL": "30 16 12 -0.1",
    "RADIAL": "30 16 12 -0.1 0.02",
    "OPENCV": "30 31 17 11 -0.1 0.02 0.003 -0.002",
    "FULL_OPENCV": "30 31 17 11 -0.1 0.02 0.003 -0.002 0.01 0.03 0.01 0.02",
    "OPENCV_FISHEYE": "30 31 17 11 -0.1 0.02 0.01 -0.01",
    "RADIAL_FISHEYE": "30 16 12 -0.1 0.02",
}


def write_model(folder, cameras=("PINHOLE 32 24 30 31 17 11",), count=4, name="{}.JPG"):
    folder.mkdir(parents=True)
    (folder / "cameras.txt").write_text("".join(f"{n} {camera}\n" for n, camera in enumerate(cameras, 1)))
    lines = [f"{n + 1} 0.8 0.2 0.4 0.4 {n} 1 2 {n % len(cameras) + 1} {name.format(n)}\n\n" for n in range(count)]
    (folder / "images.txt").write_text("# a comment\n" + "".join(lines))
    (folder / "points3D.txt").write_text("")
    return folder


def write_images(folder, count=4, size=(32, 24), name="{}.JPG", **options):
    for number in range(count):
        (folder / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", size).save(folder / name.format(number), **options)


@pytest.mark.parametrize("is_binary", [False, True])
def test_rays_equal_colmaps_own_for_each_camera_model(tmp_path, is_binary):
    folder = write_model(
        tmp_path / "sparse", [f"{name} 32 24 {values}" for name, values in MODELS.items()], len(MODELS)
    )
    write_images(tmp_path / "images", len(MODELS))
    model = pycolmap.Reconstruction(folder)
    if is_binary:
        for path in folder.iterdir():
            path.unlink()
        model.write_binary(folder)
    centres = torch.cartesian_prod(torch.arange(24), torch.arange(32)).flip(1) + 0.5
    for number, view in enumerate(load_scene(tmp_path, 1, 0).train, 1):
        origins, directions = view.camera.rays()
        seen = model.images[number].camera.img_from_cam(
            model.images[number].cam_from_world() * (origins + 2 * directions).double().numpy()
        )
        assert np.abs(seen - centres.numpy()).max() < 1e-2, model.images[number].camera


def test_largest_of_several_models_is_taken_and_the_posed_images_are_counted(tmp_path, caplog):
    write_model(tmp_path / "sparse" / "0", count=2), write_model(tmp_path / "sparse" / "1", count=5)
    write_images(tmp_path / "images", 7)
    with caplog.at_level("INFO"):
        assert len(load_scene(tmp_path, 1, 0).train) == 5
    assert "5 of the 7 images" in caplog.text
    assert "largest of 2 models" in caplog.text
    assert len(load_scene(tmp_path / "sparse" / "0", 1, 0).train) == 2


def test_shrunk_folders_subfolders_and_exif(tmp_path):
    write_model(tmp_path / "sparse" / "0", name="left/{}.jpg")
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    write_images(tmp_path / "images", name="left/{}.JPG", exif=exif)
    write_images(tmp_path / "images_2", size=(16, 12), name="left/{}.png")
    (tmp_path / "images" / "left" / "3.JPG").unlink()
    sizes = {
        factor: (len(views := load_scene(tmp_path, factor, 0).train), views[0].camera.width, views[0].camera.fx)
        for factor in (1, 2, 4)
    }
    assert sizes == {1: (3, 32, 30), 2: (4, 16, 15), 4: (4, 8, 7.5)}


def test_unsupported_fisheye_and_damaged_model_are_refused_by_name(tmp_path):
    folder = write_model(tmp_path / "sparse", ["THIN_PRISM_FISHEYE 32 24 30 30 16 12" + " 0" * 8])
    with pytest.raises(UserError, match="no images folder"):
        load_scene(tmp_path, 1, 0)
    write_images(tmp_path / "images")
    with pytest.raises(UserError, match="THIN_PRISM_FISHEYE, which is not supported"):
        load_scene(tmp_path, 1, 0)
    (folder / "images.txt").unlink()
    with pytest.raises(UserError, match="Cannot read the COLMAP model"):
        load_scene(tmp_path, 1, 0)


@pytest.mark.parametrize("name", ["cameras.bin", "images.bin", "points3D.bin"])
@pytest.mark.parametrize("kept", [0, -3])
def test_binary_model_that_is_cut_short_is_refused(tmp_path, name, kept):
    options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_frames_per_rig=3, num_points3D=10)
    pycolmap.synthesize_dataset(options).write_binary(tmp_path)
    with pytest.raises(UserError, match="no images folder"):
        load_scene(tmp_path, 1, 0)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(UserError, match="Cannot read the COLMAP model"):
        load_scene(tmp_path, 1, 0)


def test_bounds_follow_the_sparse_points_and_not_their_strays():
    views = shapes.built_in_scene(downscale=4).train
    for view in views:
        view.rgba[..., 3] = 255
    subject = torch.rand(500, 3, generator=torch.Generator().manual_seed(0)) * 0.4 + torch.tensor([0.1, -0.2, -0.2])
    bounds = find_bounds(views, torch.cat([subject, torch.tensor([[50.0, 0, 0], [0, 2.5, 0]]).repeat(30, 1)]))
    assert bounds.center == pytest.approx([0.3, 0, 0], abs=0.02)
    assert 0.2 < bounds.radius < 0.3


def test_too_few_sparse_points_leave_the_bounds_to_the_cameras():
    views = [View(view.camera, torch.full_like(view.rgba, 255)) for view in shapes.built_in_scene(downscale=12).train]
    assert find_bounds(views, torch.eye(3) / 100) == find_bounds(views)


def test_each_view_of_a_text_model_has_the_points_that_it_sees(tmp_path):
    folder = write_model(tmp_path / "sparse", count=2)
    write_images(tmp_path / "images", 2)
    (folder / "points3D.txt").write_text("".join(f"{n} {n} 0.5 -2 9 9 9 0.1 1 0\n" for n in (7, 3, 5)))
    listing = (folder / "images.txt").read_text()
    (folder / "images.txt").write_text(listing.replace("0.JPG\n", "0.JPG\n1.5 2.5 3 4 4 -1 8.5 9 7"))
    scene = load_scene(tmp_path, 1, 0)
    assert scene.points.tolist() == [[3, 0.5, -2], [5, 0.5, -2], [7, 0.5, -2]]
    assert scene.train[0].points.tolist() == [[3, 0.5, -2], [7, 0.5, -2]]
