"""Bytes that are not UTF-8, in each kind of text file that a recipe reads."""

import os
import re
import subprocess

import pytest
import trimesh
from launching import train
from test_colmap import write_images, write_model
from test_meshes import box_obj, read, volume

from accel_train import UserError, load_model
from accel_train.recipes.motion.bvh import read_bvh, write_bvh
from accel_train.recipes.motion.walks import made_up_walks
from accel_train.recipes.scenes.loading import load_scene
from accel_train.recipes.text.data import read_corpus

RUSSIAN = "съешь ещё этих булок\n" * 10
BOX = trimesh.creation.box([1, 2, 3])
STL = BOX.export(file_type="stl_ascii").encode()
PLY = BOX.export(file_type="ply", encoding="ascii")
COMMENT = b"comment gr\xf6\xdfe \x85element x y\nelement vertex"


@pytest.mark.parametrize(
    ("content", "cause", "advice", "meant"),
    [
        (RUSSIAN.encode()[:-2], "not UTF-8 at line 10, byte 36", 1, RUSSIAN[:-2]),
        (
            ("plain\n" * 20 + "a café\n").encode("cp1252"),
            "not UTF-8 at line 21, byte 6",
            0,
            "plain\n" * 20 + "a café\n",
        ),
        (RUSSIAN.encode("utf-16"), "is UTF-16,", 0, RUSSIAN),
        (RUSSIAN.encode("utf-32"), "is UTF-32,", 0, RUSSIAN),
        (("plain\n" * 20).encode("utf-16-le"), "is UTF-16LE,", 0, "plain\n" * 20),
    ],
    ids=["cut", "windows", "utf-16", "utf-32", "no-mark"],
)
def test_corpus_that_is_not_utf8_is_refused_with_a_command_that_fixes_it(tmp_path, content, cause, advice, meant):
    (path := tmp_path / "Anna's $book.txt").write_bytes(content)
    with pytest.raises(UserError, match=cause) as refusal:
        read_corpus(path)
    subprocess.run(re.findall(r"iconv [^`]*", str(refusal.value))[advice], shell=True, check=False)
    assert read_corpus(tmp_path / "Anna's $book-utf8.txt") == meant


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.obj", b"# \xff\x85 v 9 9 9 \xe9\n" + box_obj().encode() + b"g gr\xf6\xdfe\n"),
        ("a.stl", STL.replace(b"solid", b"solid gr\xf6\xdfe")),
        ("a.ply", PLY.replace(b"element vertex", COMMENT)),
        ("a.ply", BOX.export(file_type="ply").replace(b"element vertex", COMMENT)),
    ],
    ids=["obj", "stl", "ply", "binary-ply"],
)
def test_stray_byte_in_a_comment_or_name_of_a_mesh_does_no_harm(tmp_path, name, content):
    assert volume(read(tmp_path, name, content)) == pytest.approx(6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.obj", b"v 1\xe90 0 0\n" + box_obj().encode()),
        ("a.obj", b"v\xa01 0 0\n" + box_obj().encode()),
        ("a.stl", STL.replace(b"1.5", b"1\xe9.5", 1)),
        ("a.stl", b"1.\xe95".join(STL.rsplit(b"1.5", 1))),
        ("a.ply", PLY.replace(b"1.5", b"1\xe9.5", 1)),
    ],
    ids=["obj", "obj-keyword", "stl", "stl-last", "ply"],
)
def test_stray_byte_in_a_number_of_a_mesh_is_an_error(tmp_path, name, content):
    with pytest.raises(UserError, match="Cannot read"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(("name", "text"), {"a.obj": box_obj(), "a.stl": STL.decode(), "a.ply": PLY.decode()}.items())
def test_mesh_in_utf16_is_refused_by_that_name(tmp_path, name, text):
    with pytest.raises(UserError, match="is UTF-16"):
        read(tmp_path, name, text.encode("utf-16"))


def test_joints_that_differ_in_a_stray_byte_stay_apart_through_a_run(tmp_path, out):
    (folder := tmp_path / "clips").mkdir()
    for name, walk in made_up_walks(3, 45).items():
        write_bvh(path := folder / f"{name}.bvh", walk)
        path.write_bytes(path.read_bytes().replace(b"LeftHand", b"Hand\xe4").replace(b"RightHand", b"Hand\xf6"))
    (tmp_path / "short.yaml").write_text("phases: {clean: {steps: 1}, noisy: {steps: 1}}")
    train("motion", out, f"--task.data {folder} --config {tmp_path}/short.yaml --media.samples 0 --task.width 8")
    exported = read_bvh(next(out.glob("predictions/*/*.bvh"))).names
    assert {"Hand\\xe4", "Hand\\xf6"} <= set(exported)
    assert sorted(exported) == sorted(load_model(out).skeleton.names)


def test_bvh_with_a_stray_byte_in_a_number_or_in_utf16_is_refused(tmp_path):
    write_bvh(path := tmp_path / "a.bvh", made_up_walks(1, 10)["walk-0"])
    sound = path.read_bytes()
    path.write_bytes(sound[:-3] + b"\xe9" + sound[-3:])
    with pytest.raises(UserError, match="Cannot read the BVH file"):
        read_bvh(path)
    path.write_bytes(sound.decode().encode("utf-16"))
    with pytest.raises(UserError, match="is UTF-16"):
        read_bvh(path)


def test_colmap_names_match_the_disk_byte_for_byte(tmp_path):
    listing = write_model(tmp_path / "sparse", count=2) / "images.txt"
    listing.write_bytes(
        b"# \xe9\n" + listing.read_bytes().replace(b"0.JPG", b"\xe4.JPG").replace(b"1.JPG", b"\xf6.JPG")
    )
    write_images(tmp_path / "images", 1, (32, 24), os.fsdecode(b"\xe4.JPG"))
    with pytest.raises(UserError, match=r"\\xf6\.JPG, which is not UTF-8.*iconv"):
        load_scene(tmp_path, 1, 0)
    write_images(tmp_path / "images", 1, (16, 12), os.fsdecode(b"\xf6.JPG"))
    assert [view.camera.width for view in load_scene(tmp_path, 1, 0).train] == [32, 16]
    listing.write_bytes(listing.read_bytes().replace(b"0.8", b"0.\xe98"))
    with pytest.raises(UserError, match=r"line 3 of images\.txt"):
        load_scene(tmp_path, 1, 0)


def test_json_that_is_not_utf8_is_refused_with_the_place(tmp_path):
    (tmp_path / "transforms.json").write_bytes(b'{\n"caf\xe9": 1}')
    with pytest.raises(UserError, match="not UTF-8 at line 2, byte 5"):
        load_scene(tmp_path, 1, 0)


@pytest.mark.parametrize("end", [b"\r", b"\r\n"])
def test_stl_may_have_any_line_ends(tmp_path, end):
    assert volume(read(tmp_path, "a.stl", STL.replace(b"\n", end))) == pytest.approx(6)
