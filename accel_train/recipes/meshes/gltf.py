"""Read a GLB file through trimesh, with what trimesh would pass over in silence fixed or refused."""

import io
import json
import struct
from typing import Any

from accel_train import import_extra

NEEDS_A_DECODER = ("KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression")
LARGEST = {5120: 127, 5121: 255, 5122: 32767, 5123: 65535}
"""Of each type of integer, which stands for 1 where an accessor is normalised."""
TRIANGLE_FAN = 6


def parse_glb(content: bytes) -> tuple[Any, Any]:
    """The vertices and triangles of its scene."""
    magic, _, _, length, kind = struct.unpack_from("<4sIII4s", content)
    if (magic, kind) != (b"glTF", b"JSON"):
        raise ValueError("it is not glTF 2 in binary form")
    tree, rest = json.loads(content[20 : 20 + length]), content[20 + length :]
    for node in list(tree.get("nodes", [])):
        if "mesh" in node:
            _refuse_what_is_passed_over(tree, node)
            _scale_quantised(tree, node)
    text = json.dumps(tree).encode()
    text += b" " * (-len(text) % 4)
    fixed = struct.pack("<4sIII4s", magic, 2, 20 + len(text) + len(rest), len(text), kind) + text + rest
    trimesh = import_extra("trimesh", "mesh", "Reading a mesh")
    # From memory, so that no other file is opened, whatever this one names.
    mesh = trimesh.load_scene(io.BytesIO(fixed), file_type="glb", process=False, skip_materials=True).to_mesh()
    return mesh.vertices, mesh.faces


def _positions(tree: Any, node: Any) -> list[Any]:
    attributes = [primitive["attributes"] for primitive in tree["meshes"][node["mesh"]]["primitives"]]
    return [tree["accessors"][each["POSITION"]] for each in attributes if "POSITION" in each]


def _refuse_what_is_passed_over(tree: Any, node: Any) -> None:
    mesh = tree["meshes"][node["mesh"]]
    features = {name: name in tree.get("extensionsRequired", ()) for name in NEEDS_A_DECODER} | {
        "EXT_mesh_gpu_instancing": "EXT_mesh_gpu_instancing" in node.get("extensions", ()),
        "a sparse accessor": any("sparse" in accessor for accessor in _positions(tree, node)),
        "a triangle fan": any(primitive.get("mode") == TRIANGLE_FAN for primitive in mesh["primitives"]),
        "a morph target with a weight": any(node.get("weights", mesh.get("weights", ()))),
    }
    for name, is_used in features.items():
        if is_used:
            raise ValueError(f"it has {name}, which is not supported")


def _scale_quantised(tree: Any, node: Any) -> None:
    """trimesh takes normalised integers as they are, so their mesh moves into a child node that scales them."""
    scales = {1 / LARGEST[each["componentType"]] if each.get("normalized") else 1 for each in _positions(tree, node)}
    if len(scales) > 1 or (scales - {1} and "skin" in node):
        raise ValueError("it has a mesh that is quantised in part, or with a skin, which is not supported")
    if scales - {1}:
        tree["nodes"].append({"mesh": node.pop("mesh"), "scale": [scales.pop()] * 3})
        node.setdefault("children", []).append(len(tree["nodes"]) - 1)
