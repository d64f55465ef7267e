"""`accel-train poses`, on pictures of a textured room whose cameras are known."""

import inspect
import math
import shutil
from pathlib import Path

import av
import numpy as np
import PIL.Image
import PIL.ImageFilter
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial import procrustes

from accel_train import UserError
from accel_train.recipes.motion.animate import animate
from accel_train.recipes.multiview.reconstruct import reconstruct
from accel_train.recipes.scenes.cameras import look_at
from accel_train.recipes.scenes.captures import copy_photos
from accel_train.recipes.scenes.loading import load_scene
from accel_train.recipes.scenes.poses import poses
from accel_train.recipes.scenes.videos import copy_sharp_frames

CAMERAS = [
    look_at(
        torch.tensor([0.12 * n - 0.4, 0.2 * math.sin(n), 0.1 * math.cos(2 * n)]),
        torch.ones(3),
        torch.eye(3)[2],
        240,
        180,
        1.0,
    )
    for n in range(7)
]


def photo(camera):
    """From inside a cube, whose walls cut through a block of noise."""
    noise = torch.rand(1, 3, 64, 64, 64, generator=torch.Generator().manual_seed(0))
    origins, directions = camera.rays()
    points = origins + ((1.5 * directions.sign() - origins) / directions).amin(1, keepdim=True) * directions
    colors = F.grid_sample(noise, (points / 1.6).view(1, 1, camera.height, camera.width, 3), align_corners=False)[
        0, :, 0
    ]
    return PIL.Image.fromarray(((colors - 0.5) * 500 + 128).clamp(0, 255).byte().permute(1, 2, 0).numpy())


def write_video(path, images, rotation=0):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"crf": "10"})
        stream.width, stream.height = images[0].size
        stream.set_display_rotation(rotation)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def test_video_gives_the_true_cameras_from_its_sharp_frames_and_the_same_again(tmp_path, capsys):
    blur = PIL.ImageFilter.GaussianBlur(2)
    frames = [image for sharp in map(photo, CAMERAS) for image in (sharp.filter(blur), sharp, sharp.filter(blur))]
    video = write_video(tmp_path / "my clip.MOV", frames)
    for name in ("scene", "again"):
        poses(video, tmp_path / name, frames=len(CAMERAS))
    assert "7 of 7 images have a pose" in capsys.readouterr().out
    assert sorted(int(path.stem) for path in (tmp_path / "scene" / "images").iterdir()) == list(range(1, 21, 3))
    found, again = ([view.camera.position for view in load_scene(tmp_path / n, 1, 0).train] for n in ("scene", "again"))
    assert procrustes(torch.stack(found).numpy(), [camera.position.tolist() for camera in CAMERAS])[2] < 0.01
    assert torch.equal(torch.stack(found), torch.stack(again))


def test_frames_and_photos_are_turned_as_a_player_shows_them(tmp_path):
    image, exif = PIL.Image.new("RGB", (64, 32)), PIL.Image.Exif()
    image.paste("white", (0, 0, 32, 32))  # the left half, which a quarter turn clockwise brings to the top
    exif[0x0112] = 6
    for name in ("photos", "out"):
        (tmp_path / name).mkdir()
    image.save(tmp_path / "photos" / "IMG 1.JPG", exif=exif)
    copy_photos(tmp_path / "photos", tmp_path / "out", longest_side=32)
    copy_sharp_frames(write_video(tmp_path / "a.mp4", [image], rotation=-90), tmp_path / "out", 32, count=1)
    paths = list((tmp_path / "out").iterdir())
    assert len(paths) == 2
    for path in paths:
        pixels = np.array(PIL.Image.open(path))
        assert pixels.shape == (32, 16, 3)
        assert pixels[4].min() > 200 > 50 > pixels[-4].max()
        assert PIL.Image.open(path).getexif().get(0x0112) is None


def test_photos_without_a_pose_are_named_with_advice(tmp_path, capsys):
    for number, image in enumerate([*map(photo, CAMERAS[:5]), *[PIL.Image.new("RGB", (240, 180))] * 2]):
        image.save(tmp_path / f"{number}.png")
    with pytest.raises(UserError, match="accel-train poses"):
        load_scene(tmp_path, 1, 0)
    (tmp_path / "empty").mkdir()
    (tmp_path / "scene").symlink_to(tmp_path / "empty")
    poses(tmp_path, tmp_path / "scene")
    said = capsys.readouterr().out
    assert "5 of 7 images have a pose" in said
    assert "0005-5.png, 0006-6.png" in said
    assert "That is few" in said


def test_scene_is_refused_at_every_moment_before_it_is_whole(tmp_path, monkeypatch):
    for number, camera in enumerate(CAMERAS[:4]):
        photo(camera).save(tmp_path / f"{number}.png")
    out, copy, begun = tmp_path / "new" / "scene", shutil.copyfile, []

    def watched_copy(source, target, **options):
        if out in (target := Path(target)).parents:
            begun.append(target.name)
            for part in (b"", Path(source).read_bytes()[:20]):
                target.write_bytes(part)
                with pytest.raises(UserError):
                    load_scene(out, 1, 0)
        return copy(source, target, **options)

    monkeypatch.setattr(shutil, "copyfile", watched_copy)
    poses(tmp_path, out)
    assert {"0000-0.png", "images.bin", "cameras.bin"} <= set(begun)
    assert len(load_scene(out, 1, 0).train) == 4


@pytest.mark.parametrize(
    ("command", "out", "taken"),
    [(poses, "a", "a"), (poses, "a", "a/notes"), (animate, "a.bvh", "a.bvh"), (reconstruct, "a.ply", "a.json")],
)
@pytest.mark.parametrize("is_link", [False, True])
def test_commands_write_over_no_file_and_through_no_link(tmp_path, command, out, taken, is_link):
    PIL.Image.new("RGB", (8, 8)).save(tmp_path / "0.png")
    (path := tmp_path / taken).parent.mkdir(exist_ok=True)
    if is_link:
        path.symlink_to(tmp_path / "absent")
    else:
        path.write_text("mine")
    sources = [str(tmp_path)] * (1 if command is poses else 2)
    with pytest.raises(UserError, match=r"exists\. Choose"):
        inspect.getmodule(command).main([*sources, "--out", str(tmp_path / out)])


def test_capture_that_gives_nothing_leaves_nothing(tmp_path):
    (tmp_path / "notes.mp4").write_text("not a video")
    with pytest.raises(UserError, match=r"Cannot read .*notes\.mp4 as a video"):
        poses(tmp_path / "notes.mp4", tmp_path / "scene")
    with pytest.raises(UserError, match="No poses were found for the 4 images"):
        poses(write_video(tmp_path / "dark.mp4", [PIL.Image.new("RGB", (128, 128))] * 4), tmp_path / "scene")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dark.mp4", "notes.mp4"]
