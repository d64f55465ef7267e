"""Splats from other trainers' PLY files, and into the compact file for the web."""

import gzip
import struct
import sys

import av
import numpy as np
import plyfile
import pytest
import torch
from dense_splats import dense_render, random_scene
from launching import results, train, weights
from scipy.spatial.transform import Rotation
from test_radiance import write_blender_scene

from accel_train import UserError, load_model
from accel_train.commands.render import render
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.splat import Splat
from accel_train.recipes.splat.model import Splats
from accel_train.recipes.splat.ply import read_splats, write_splats
from accel_train.recipes.splat.spz import DISTANCE, write_spz
from accel_train.recipes.splat.start import info_without_photos

SHORT = "--task.turntable-frames 0 --media.samples 0"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return f"{SHORT} --task.data {write_blender_scene(tmp_path_factory.mktemp('scene'))}"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, flags):
    return train("splat", tmp_path_factory.mktemp("splat"), f"{flags} --steps 100 --task.densify-every 30")


def write_foreign(path, splats, text=False, without=()):
    """With no normals, and the properties in the order of their names."""
    columns = dict(zip("xyz", splats.means.T, strict=True)) | {"opacity": splats.opacity_logits}
    tables = {"f_dc": splats.colors, "f_rest": splats.harmonics.mT.flatten(1)}
    for name, table in (tables | {"scale": splats.log_scales, "rot": splats.rotations}).items():
        columns |= {f"{name}_{number}": column for number, column in enumerate(table.T)}
    names = sorted(columns.keys() - set(without))
    rows = np.rec.fromarrays([columns[name].numpy() for name in names], names=names)
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "vertex")], text=text).write(path)
    return path


def picture(splats, camera):
    coefficients = torch.cat([splats.colors[:, None], splats.harmonics], 1).double()
    return dense_render(*(values.double() for values in splats[:4]), coefficients, camera).float()


@pytest.mark.parametrize(("harmonics", "is_text"), [(0, False), (3, True), (15, False)])
def test_another_trainers_file_shows_its_picture(tmp_path, harmonics, is_text):
    splats, camera = random_scene()
    splats = splats._replace(means=splats.means / 4, harmonics=splats.harmonics[:, :harmonics])
    splats.opacity_logits[0] = torch.inf
    path = write_foreign(tmp_path / "point_cloud.ply", splats, is_text)
    model, expected = load_model(path, Splat), picture(splats, camera)
    camera.T_world_camera[:3, 3] -= splats.means.median(0).values  # from which the model counts
    torch.testing.assert_close(
        model.render(camera, (0, 0, 0)).rgb, expected[:3].permute(1, 2, 0).clamp(0, 1), atol=2e-3, rtol=0
    )


def test_file_is_filmed_without_a_run_also_where_a_folders_name_has_a_colon(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "10:30").mkdir()
    (folder / "a.PLY").write_bytes((trained / "splats.ply").read_bytes())
    render(folder.relative_to(tmp_path) / "a.PLY", size=(32, 32), seconds=0.1)
    with av.open(folder / "orbit.mp4") as container:
        frame = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert frame[0, 0].min() > 230
    assert frame[12:20, 12:20].min() < 150


def test_file_is_scored_as_its_run_and_trained_on(trained, flags, out, other):
    flags += f" --init-from {trained}/splats.ply"
    assert results(train("splat", out, f"{flags} --eval-only"))["test/psnr"] == pytest.approx(
        results(trained)["test/psnr"], abs=0.01
    )
    train("splat", other, f"{flags} --steps 4 --optim.lr 1e-9", stop_at=2)
    found = weights(train("splat", other, f"{flags} --steps 4 --optim.lr 1e-9"))["means"]
    torch.testing.assert_close(found, weights(trained)["means"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("without", "message"), [("scale_2", "2D Gaussian"), ("f_dc_0", "f_dc_0"), ("f_rest_0", "44")])
def test_file_of_something_else_is_refused_with_the_cause(tmp_path, without, message):
    with pytest.raises(UserError, match=message):
        read_splats(write_foreign(tmp_path / "a.ply", random_scene()[0], without=[without]))


def test_far_scene_has_its_count_on_the_third_line_and_comes_back_whole(tmp_path):
    splats, origin = random_scene(count=5)[0], torch.tensor([500_000.0, 4_000_000, 0], dtype=torch.float64)
    write_splats(tmp_path / "a.ply", Splats(splats, [0, 0, 0], 1, 1, False), origin, up=[0, 0, 1.0])
    assert (tmp_path / "a.ply").read_bytes().split(b"\n")[2] == b"element vertex 5"
    found, up, _ = read_splats(tmp_path / "a.ply")
    assert up == [0, 0, 1]
    torch.testing.assert_close(found.means - origin, splats.means.double(), atol=1e-6, rtol=0)


def read_spz(path, like):
    """By Niantic's description of version 3."""
    content = gzip.decompress(path.read_bytes())
    magic, version, count, degree, bits, _, _ = struct.unpack("<4sIIBBBB", content[:16])
    assert (magic, version, degree) == (b"NGSP", 3, 3)
    body = np.frombuffer(content, np.uint8, offset=16).astype(np.int64)
    parts = np.split(body, count * np.cumsum([9, 1, 3, 3, 4]))
    positions, alphas, colors, scales, rotations, harmonics = (part.reshape(count, -1) for part in parts)
    positions = positions.reshape(count, 3, 3) @ 256 ** np.arange(3)
    packed, quaternions = rotations @ 256 ** np.arange(4), np.zeros((count, 4))
    for row, word in zip(quaternions, packed.tolist(), strict=True):  # the three smallest of x, y, z, w
        others = [axis for axis in (3, 2, 1, 0) if axis != word >> 30]
        row[others] = [
            (word >> shift & 511) / 511 * 0.5**0.5 * (-1) ** (word >> shift + 9 & 1) for shift in (0, 10, 20)
        ]
        row[word >> 30] = (1 - row @ row) ** 0.5
    values = (
        (positions - (positions >= 2**23) * 2**24) / 2**bits,
        scales / 16 - 10,
        np.roll(quaternions, 1, axis=1),
        torch.from_numpy(alphas[:, 0] / 255).logit(1e-6),
        (colors / 255 - 0.5) / 0.15,
        (harmonics.reshape(count, 15, 3) - 128) / 128,
    )
    return like._make(map(torch.as_tensor, values))


def test_compact_file_is_upright_small_and_shows_the_same_picture(tmp_path, trained):
    splats, camera = random_scene()
    splats = splats._replace(harmonics=splats.harmonics.clamp(-0.9, 0.9), colors=splats.colors.clamp(-3, 3))
    axes = torch.from_numpy(Rotation.from_rotvec([0.5, -1.1, 0.7]).as_matrix()).float()  # rows: right, up, back
    orbit = Orbit([0, 0, 0], axes[1].tolist(), (axes[2] + 0.3 * axes[1]).tolist(), 6.3, 1, 1)
    write_spz(tmp_path / "a.spz", Splats(splats, [0, 0, 0], 1, 1, False), orbit)
    camera.T_world_camera[:3, 3] *= DISTANCE
    expected = picture(
        splats._replace(means=DISTANCE * splats.means, log_scales=splats.log_scales + np.log(DISTANCE)), camera
    )
    camera.T_world_camera[:3] = axes @ camera.T_world_camera[:3]
    found = picture(read_spz(tmp_path / "a.spz", splats), camera)
    assert -10 * (found - expected).square().mean().log10() > 30
    assert (trained / "splats.spz").stat().st_size < (trained / "splats.ply").stat().st_size / 4


def test_up_is_read_from_nerfstudios_comment(tmp_path):
    path = write_foreign(tmp_path / "a.ply", random_scene(count=5)[0])
    path.write_bytes(path.read_bytes().replace(b"element vertex", b"comment Vertical Axis: z\nelement vertex"))
    assert read_splats(path).up == [0, 0, 1]


def test_compressed_ply_is_refused_as_such(tmp_path):
    columns = {"chunk": "min_x", "vertex": "packed_position"}
    elements = [plyfile.PlyElement.describe(np.zeros(2, [(column, "u4")]), name) for name, column in columns.items()]
    plyfile.PlyData(elements).write(tmp_path / "a.ply")
    with pytest.raises(UserError, match="compressed PLY"):
        read_splats(tmp_path / "a.ply")


def test_export_without_the_converter_warns_and_still_writes_the_ply(tmp_path, monkeypatch, caplog):
    task = Splat(turntable_frames=0)
    task.data_info = info_without_photos(torch.rand(10, 3), up=None)
    monkeypatch.setitem(sys.modules, "gaussforge", None)
    task.export_files(model := task.build_model(), tmp_path)
    assert "There is no splats.spz" in caplog.text
    assert len(read_splats(tmp_path / "splats.ply").splats.means) == len(model)
