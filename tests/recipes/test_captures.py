"""Videos, photos and masks as phones and other tools make them."""

from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pycolmap
import pytest
from test_colmap import write_images, write_model
from test_poses import CAMERAS, photo
from test_scenes import cameras, write_scene

from accel_train import UserError
from accel_train.recipes.data_folders import search
from accel_train.recipes.radiance import Radiance
from accel_train.recipes.scenes.captures import copy_photos
from accel_train.recipes.scenes.loading import load_scene
from accel_train.recipes.scenes.poses import poses
from accel_train.recipes.scenes.videos import _stretch_of_each, copy_sharp_frames

BT2020_FROM_BT709 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def frames_of(tmp_path, frames, count=1, prepare=lambda stream: None):
    (images := tmp_path / "frames").mkdir()
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=60, options={"crf": "1"})
        stream.width, stream.height = frames[0].width, frames[0].height
        prepare(stream)
        for frame in (*frames, None):
            container.mux(stream.encode(frame))
    copy_sharp_frames(tmp_path / "a.mp4", images, 1000, count)
    return {int(path.stem): np.asarray(PIL.Image.open(path)) / 255 for path in sorted(images.iterdir())}


def hdr_signal(srgb, transfer):
    """By BT.2100, with the white of ordinary pictures at 203 nits, as BT.2408 has it."""
    nits = 203 * BT2020_FROM_BT709 @ ((srgb + 0.055) / 1.055) ** 2.4
    if transfer == "PQ":
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000) ** (1 / 1.2 - 1)
    return np.where(scene < 1 / 12, np.sqrt(3 * scene), 0.178833 * np.log(abs(12 * scene - 0.284669)) + 0.559911)


@pytest.mark.parametrize(("transfer", "number"), [("HLG", 18), ("PQ", 16)])
def test_hdr_video_gives_the_colour_of_its_scene(tmp_path, transfer, number):
    srgb = np.array([0.7, 0.4, 0.25])
    red, _, blue = signal = hdr_signal(srgb, transfer)
    luma, frame = signal @ [0.2627, 0.678, 0.0593], av.VideoFrame(64, 32, "yuv420p10le")
    values = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
    for plane, value in zip(frame.planes, values, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(value), "<u2").tobytes())

    def tag(stream):
        stream.pix_fmt, tags = "yuv420p10le", stream.codec_context
        tags.colorspace, tags.color_primaries, tags.color_trc, tags.color_range = 9, 9, number, 1

    assert frames_of(tmp_path, [frame], prepare=tag)[0][16, 32] == pytest.approx(srgb, abs=0.04)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frame_is_turned_and_mirrored_as_its_matrix_says(tmp_path, turns, is_mirrored):
    stored = np.random.default_rng(0).random((2, 4, 1)).repeat(16, 0).repeat(16, 1).repeat(3, 2)
    frame = av.VideoFrame.from_ndarray((255 * stored).astype(np.uint8), "rgb24")
    found = frames_of(tmp_path, [frame], 1, lambda stream: stream.set_display_rotation(90 * turns, hflip=is_mirrored))
    shown = np.rot90(stored, turns)
    assert np.abs(found[0] - (shown[:, ::-1] if is_mirrored else shown)).mean() < 0.02


def test_frames_are_spread_in_time_at_a_variable_rate(tmp_path):
    frames, ticks = [], [*range(60), *range(60, 240, 12)]  # one second in the light, and three in the dark
    for tick in ticks:
        frames.append(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24"))
        frames[-1].pts, frames[-1].time_base = tick, Fraction(1, 60)
    # All are equally sharp, so each stretch gives its first. By their count, three would be of the first second.
    assert [ticks[number] for number in frames_of(tmp_path, frames, count=4)] == pytest.approx([0, 60, 120, 180], abs=4)


def test_masks_and_transparency_pass_through_poses(tmp_path):
    mask = PIL.Image.new("L", (240, 180), 255)
    mask.paste(0, (0, 0, 240, 45))
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for number, image in enumerate(map(photo, CAMERAS[:4])):
        if number % 2:
            image.putalpha(mask)
        else:
            mask.save(tmp_path / "masks" / f"shot {number}_mask.png")
        image.save(tmp_path / "images" / f"shot {number}.png")
    poses(tmp_path, tmp_path / "scene")
    views = load_scene(tmp_path / "scene", 1, 0).train
    kept = [view.rgba[..., 3] > 0 if number % 2 else view.mask for number, view in enumerate(views)]
    assert len(kept) == 4
    assert all(np.array_equal(each, np.asarray(mask) > 0) for each in kept)
    model = pycolmap.Reconstruction(tmp_path / "scene/sparse/0")
    assert min(point.xy[1] for image in model.images.values() for point in image.points2D) >= 45


@pytest.mark.parametrize("is_upright", [False, True])
def test_mask_of_a_turned_photo_is_turned_with_it(tmp_path, is_upright):
    image, exif = PIL.Image.new("RGB", (64, 32)), PIL.Image.Exif()
    image.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6
    for name in ("photos/masks", "out/images"):
        (tmp_path / name).mkdir(parents=True)
    image.save(tmp_path / "photos/a.jpg", exif=exif)
    (image.rotate(-90, expand=True) if is_upright else image).save(tmp_path / "photos/masks/a.png")
    copy_photos(tmp_path / "photos", tmp_path / "out/images", longest_side=32)
    copied, mask = (PIL.Image.open(tmp_path / name) for name in ("out/images/0000-a.jpg", "out/masks/0000-a.jpg.png"))
    assert np.array_equal(np.asarray(copied.convert("L")) > 127, np.asarray(mask) > 127)


def test_zoomed_photos_get_a_camera_of_their_own(tmp_path):
    for number, camera in enumerate(CAMERAS):
        zoom, exif = 1.4 if number % 3 == 1 else 1, PIL.Image.Exif()
        exif.get_ifd(0x8769).update({0x920A: 6.8, 0xA405: round(32 * zoom), 0xA404: zoom})
        zoomed = type(camera)(camera.T_world_camera, 240, 180, camera.fx * zoom, camera.fy * zoom, 120, 90)
        photo(zoomed).save(tmp_path / f"{number}.jpg", quality=95, exif=exif)
    poses(tmp_path, tmp_path / "scene")
    found = [view.camera.fx / CAMERAS[0].fx for view in load_scene(tmp_path / "scene", 1, 0).train]
    assert len(set(found)) == 2
    assert found == pytest.approx([1, 1.4, 1, 1, 1.4, 1, 1], rel=0.08)


def scene_with_masks(folder, name):
    write_model(folder / "sparse/0")
    write_images(folder / "images")
    (folder / "masks").mkdir()
    mask = PIL.Image.new("L", (32, 24))
    mask.paste(255, (0, 0, 16, 24))
    for number in range(4):
        mask.save(folder / "masks" / name.format(number))
    return Radiance(data=folder, val_views=0, region=(0, 0, 0, 1))


@pytest.mark.parametrize("name", ["{}.png", "{}.JPG.png", "{}.mask.png", "{}_mask.PNG", "{}.JPG.jpg"])
def test_masks_are_found_under_each_tools_names(tmp_path, name):
    assert len(scene_with_masks(tmp_path, name).build_data().train) == 4 * 16 * 24


def test_masks_that_match_no_photo_are_refused_unless_each_photo_has_one(tmp_path):
    with pytest.raises(UserError, match=r"4 of the masks .* match no photo, such as seg-0.png"):
        scene_with_masks(tmp_path / "other", "seg-{}.png").build_data()
    task = scene_with_masks(tmp_path / "spare", "{}.png")
    (tmp_path / "spare/images/3.JPG").unlink()
    assert len(task.build_data().train) == 3 * 16 * 24


def test_run_that_began_without_such_masks_goes_on_without(tmp_path):
    task = scene_with_masks(tmp_path, "{}_mask.png")
    task.data_info = {"cameras": [pose.tolist() for pose in task.build_data().info["cameras"]]}
    assert len(task.build_data().train) == 4 * 32 * 24


def test_broken_model_hides_no_good_one_and_shrunk_copies_may_have_other_names(tmp_path, caplog):
    (write_model(tmp_path / "sparse/0") / "images.txt").write_text("1 0.8 cut")
    write_model(tmp_path / "sparse/1")
    write_images(tmp_path / "images")
    write_images(tmp_path / "images_4", size=(8, 6), name="image{:03}.png")
    assert [view.rgba.shape for view in load_scene(tmp_path, 4, 0).train] == [(6, 8, 4)] * 4
    assert "passed over" in caplog.text


def test_skew_that_moves_no_pixel_is_none(tmp_path):
    assert cameras(write_scene(tmp_path, top={"fl_x": 10, "sk_x": 0.0004}))


def test_linked_folders_are_searched_once_each(tmp_path):
    for name in ("data/own/a.bvh", "store/b.bvh"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    for link, target in {"again": "data/own", "linked": "store", "twice": "store", "own/up": "."}.items():
        (tmp_path / "data" / link).symlink_to(tmp_path / target)
    found = [path.relative_to(tmp_path / "data").as_posix() for path in search(tmp_path / "data") if path.is_file()]
    assert found == ["linked/b.bvh", "own/a.bvh"]


def test_frames_of_a_stream_without_times_count_as_even():
    assert _stretch_of_each([None] * 6, 3) == [0, 0, 1, 1, 2, 2]
