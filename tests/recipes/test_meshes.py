import json
import pickle
import struct

import numpy as np
import pytest
import torch
import trimesh

from accel_train import Mesh, UserError
from accel_train.recipes.meshes.extraction import extract_mesh
from accel_train.recipes.meshes.ply import read_ply
from accel_train.recipes.meshes.reading import read_mesh
from accel_train.recipes.meshes.scoring import Cloud, chamfer, surface_scores
from accel_train.recipes.meshes.solid import Solid

CORNERS = [(x, y, z) for x in (0, 1) for y in (0, 2) for z in (0, 3)]
QUADS = [(1, 2, 4, 3), (5, 7, 8, 6), (1, 5, 6, 2), (3, 4, 8, 7), (1, 3, 7, 5), (2, 6, 8, 4)]


def box_obj(vertex="v {} {} {}", index=str, quads=QUADS, shift=0):
    vertices = [vertex.format(x + shift, y, z) for x, y, z in CORNERS]
    return "\n".join([*vertices, "vt 0 0", "vn 0 0 1", *("f " + " ".join(map(index, quad)) for quad in quads)]) + "\n"


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_mesh(tmp_path / name, "--task.data")


def volume(mesh):
    return abs(trimesh.Trimesh(mesh.vertices.numpy(), mesh.faces.numpy(), process=False).volume)


@pytest.mark.parametrize(
    "content",
    [
        box_obj(),
        box_obj(vertex="v {} {} {} 0.5 0.5 1  # coloured"),
        box_obj(index="{}/1/1".format),
        box_obj(index="{}//1".format).replace(" ", "\t").replace("\n", "\r\n"),
        box_obj(index=lambda n: str(n - 9)),
        "mtllib absent.mtl\nusemtl x\ng part\ns 1\n"
        + box_obj().replace("f 1 2 ", "f 1 2 \\\n")
        + "l 1 2\nv 99 99 99\n",
        box_obj(quads=[QUADS[0][::-1], *QUADS[1:]]),
        box_obj().encode("utf-8-sig"),
        ("# größe\n" + box_obj()).encode("cp1252"),
    ],
)
def test_obj_as_tools_write_it(tmp_path, content):
    mesh = read(tmp_path, "box.OBJ", content)
    assert (len(mesh.vertices), len(mesh.faces), Solid(mesh).open_edges) == (8, 12, 0)
    assert volume(mesh) == pytest.approx(6)


def test_negative_indices_count_back_from_their_own_line(tmp_path):
    parts = [box_obj(index=lambda n: str(n - 9), shift=shift) for shift in (0, 5)]
    solid = Solid(read(tmp_path, "two.obj", "o a\n" + parts[0] + "o b\n" + parts[1]))
    assert solid.contains(torch.tensor([[0.5, 1, 1], [3, 1, 1], [5.5, 1, 1]])).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("kind", "options"), [("stl", {}), ("stl_ascii", {}), ("ply", {}), ("ply", {"encoding": "ascii"})]
)
def test_other_formats_are_welded(tmp_path, kind, options):
    box = trimesh.creation.box([1, 2, 3])
    box.visual.vertex_colors = [255, 0, 0, 255]
    mesh = read(tmp_path, f"box.{kind[:3]}", box.export(file_type=kind, **options))
    assert len(mesh.vertices) == 8
    assert volume(mesh) == pytest.approx(6)


def test_ply_of_quads_and_triangles(tmp_path):
    faces = [f"4 {' '.join(str(n - 1) for n in quad)}" for quad in QUADS[1:]] + ["3 0 1 3", "3 0 3 2"]
    header = "ply\nformat ascii 1.0\nelement vertex 8\nproperty float x\nproperty float y\nproperty float z\n"
    header += "element face 7\nproperty list uchar int vertex_indices\nend_header\n"
    content = header + "\n".join([*(" ".join(map(str, corner)) for corner in CORNERS), *faces]) + "\n"
    assert volume(read(tmp_path, "box.ply", content.replace("\n", "\r\n"))) == pytest.approx(6)


def test_glb_parts_are_placed_by_their_nodes(tmp_path):
    scene = trimesh.Scene()
    for shift in (0, 10):
        scene.add_geometry(
            trimesh.creation.box(), transform=trimesh.transformations.scale_and_translate(2, [shift, 0, 0])
        )
    mesh = read(tmp_path, "parts.glb", scene.export(file_type="glb"))
    assert volume(mesh) == pytest.approx(16)
    assert mesh.vertices[:, 0].max() == 11


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.obj", "v 0 0 0\nv 1 0 0\n", "no faces"),
        ("a.obj", "v 0 0 0\nf 1 2 3\n", "vertices are missing"),
        ("a.obj", "v 0 0 0\nv 0,5 1 1\n", "line 2"),
        ("a.obj", box_obj().replace("v 0 0 0", "v nan 0 0"), "not finite"),
        ("a.ply", trimesh.creation.box().export(file_type="ply")[:-30], "a.ply"),
        ("a.ply", trimesh.PointCloud(np.eye(3)).export(file_type="ply"), "point cloud"),
        ("a.stl", trimesh.creation.box().export(file_type="stl")[:-30], "a.stl"),
        ("a.glb", "not a mesh", "a.glb"),
        ("a.fbx", "", "not an OBJ"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_mesh_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("quads", [QUADS, [quad[::-1] for quad in QUADS]])
def test_signed_distance_equals_a_boxs_closed_form_even_inside_out(tmp_path, quads):
    points = torch.rand(500, 3) * 4 - 0.5
    outside = (points - torch.tensor([0.5, 1, 1.5])).abs() - torch.tensor([0.5, 1, 1.5])
    expected = outside.clamp(min=0).norm(dim=1) + outside.amax(1).clamp(max=0)
    torch.testing.assert_close(Solid(read(tmp_path, "box.obj", box_obj(quads=quads))).signed_distance(points), expected)


def test_open_mesh_has_a_sensible_inside(tmp_path):
    solid = Solid(read(tmp_path, "cup.obj", box_obj(quads=QUADS[:-1])))
    assert solid.open_edges == 4
    assert solid.contains(torch.tensor([[0.5, 1, 2.8], [0.5, 1, 3.2]])).tolist() == [
        True,
        False,
    ]


def test_extracted_spheres_are_outward_closed_and_their_radii_apart(tmp_path):
    small, large = (
        extract_mesh(lambda p, r=r: (p - 0.1).norm(dim=1) - r, 128, torch.device("cpu")) for r in (0.5, 0.6)
    )
    assert chamfer(small, Solid(large)) == pytest.approx(0.1, abs=1e-3)
    Mesh(small.vertices.double() + 1e7, small.faces, torch.ones_like(small.vertices)).save(tmp_path / "ball.ply")
    ball = trimesh.load_mesh(tmp_path / "ball.ply", process=False).apply_translation([-1e7] * 3)
    assert ball.is_watertight
    assert ball.volume == pytest.approx(4 / 3 * np.pi * 0.5**3, rel=0.01)
    assert ball.center_mass == pytest.approx([0.1] * 3, abs=1e-3)
    assert (ball.visual.vertex_colors == 255).all()


@pytest.mark.parametrize(("order", "name"), [("<", "little"), (">", "big")])
def test_binary_ply_of_mixed_polygons(tmp_path, order, name):
    faces = [[n - 1 for n in quad] for quad in QUADS[1:]] + [[0, 1, 3], [0, 3, 2]]
    header = f"ply\nformat binary_{name}_endian 1.0\nelement vertex 8\n" + "".join(
        f"property double {a}\n" for a in "xyz"
    )
    header += "element face 7\nproperty uchar flags\nproperty list uchar ushort vertex_index\nend_header\n"
    body = [struct.pack(f"{order}3d", *corner) for corner in CORNERS]
    body += [struct.pack(f"{order}BB{len(face)}H", 9, len(face), *face) for face in faces]
    assert volume(read(tmp_path, "box.ply", header.encode() + b"".join(body))) == pytest.approx(6)


def test_concave_polygon_covers_only_itself(tmp_path):
    outline = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]
    content = "".join(f"v {x} {x} {y}\n" for x, y in outline) + "f 1 2 3 4 5 6 7 8\n"
    mesh = read(tmp_path, "bracket.obj", content)
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).area == pytest.approx(7 * 2**0.5)


@pytest.mark.parametrize("doubled", [2, 6])
def test_double_sided_faces_count_once(tmp_path, doubled):
    mesh = read(tmp_path, "box.obj", box_obj(quads=QUADS + [(a, d, c, b) for a, b, c, d in QUADS[:doubled]]))
    assert volume(mesh) == pytest.approx(6)
    assert Solid(mesh).contains(torch.tensor([[0.1, 0.1, 0.1]])).all()


def glb(tree, blob):
    text = json.dumps(tree).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(blob), b"BIN") + blob
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def test_quantised_glb_has_its_scale_and_a_compressed_one_is_refused(tmp_path):
    blob = struct.pack("<12H", 0, 0, 0, 0, 65535, 0, 0, 0, 0, 65535, 0, 0)
    tree = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "scale": [2, 3, 1]}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "buffers": [{"byteLength": 24}],
        "bufferViews": [{"buffer": 0, "byteLength": 24, "byteStride": 8}],
        "accessors": [{"bufferView": 0, "componentType": 5123, "normalized": True, "count": 3, "type": "VEC3"}],
    }
    assert read(tmp_path, "a.glb", glb(tree, blob)).vertices.amax(0).tolist() == pytest.approx([2, 3, 0])
    with pytest.raises(UserError, match="KHR_draco_mesh_compression"):
        read(tmp_path, "a.glb", glb(tree | {"extensionsRequired": ["KHR_draco_mesh_compression"]}, blob))


def test_point_cloud_is_a_truth_with_the_f_score_of_what_is_covered(tmp_path):
    ball = extract_mesh(lambda p: p.norm(dim=1) - 0.5, 64, torch.device("cpu"))
    points = 0.5 * torch.nn.functional.normalize(torch.randn(60_000, 3, generator=torch.Generator().manual_seed(0)))
    Mesh(points[points[:, 2] > 0]).save(tmp_path / "half.ply")
    half = Cloud(read_mesh(tmp_path / "half.ply", "--task.true-mesh", may_be_cloud=True).vertices)
    scores = surface_scores(ball, half, threshold=0.02)
    # A band as high as the threshold lies near the rim. A point at the angle a below it is sin(a / 2) away.
    assert scores["recall"] == 1
    assert scores["precision"] == pytest.approx(0.52, abs=0.015)
    assert scores["fscore"] == pytest.approx(2 * 0.52 / 1.52, abs=0.015)
    angles = torch.linspace(0, torch.pi / 2, 1000)
    assert scores["chamfer"] == pytest.approx(
        torch.trapezoid((angles / 2).sin() * angles.cos(), angles).item() / 4, abs=0.004
    )


def test_ply_of_triangle_strips(tmp_path):
    header = "ply\nformat ascii 1.0\nelement vertex 8\nproperty float x\nproperty float y\nproperty float z\n"
    header += "element tristrips 1\nproperty list int int vertex_indices\nend_header\n"
    vertices = "".join(f"{x} {y} {z}\n" for x, y, z in CORNERS)
    (tmp_path / "a.ply").write_text(f"{header}{vertices}20 1 0 3 2 7 6 5 4 1 0 -1 0 4 2 6 -1 1 3 5 7\n")
    box = trimesh.Trimesh(*read_ply(tmp_path / "a.ply"), process=False)
    assert box.is_watertight
    assert box.is_winding_consistent
    assert abs(box.volume) == pytest.approx(6)


def test_field_without_a_surface_has_an_empty_mesh_that_scores_nothing():
    mesh = extract_mesh(lambda points: points.norm(dim=1) + 1, 8, torch.device("cpu"))
    assert len(mesh.vertices) == len(mesh.faces) == 0
    scores = surface_scores(mesh, Cloud(torch.zeros(1, 3)), threshold=1)
    assert scores == pytest.approx({"chamfer": np.nan, "precision": 0, "recall": 0, "fscore": 0}, nan_ok=True)


def test_solid_that_has_measured_can_go_to_a_spawned_worker(tmp_path):
    solid, point = Solid(read(tmp_path, "box.obj", box_obj())), torch.tensor([[3.0, 1, 1]])
    assert solid.distance(point).item() == pytest.approx(2)
    assert pickle.loads(pickle.dumps(solid)).distance(point).item() == pytest.approx(2)
