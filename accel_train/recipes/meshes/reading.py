"""Read OBJ, PLY, STL and GLB files as one welded triangle mesh, in the file's own coordinates."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel_train import Mesh, UserError, import_extra
from accel_train.recipes.meshes.gltf import parse_glb
from accel_train.recipes.meshes.ply import MOST_MIB, read_ply
from accel_train.recipes.meshes.repairs import orient, triangulate, weld
from accel_train.recipes.text_files import read_bytes, read_text

SUFFIXES = (".obj", ".ply", ".stl", ".glb")


def read_mesh(path: Path, flag: str, may_be_cloud: bool = False) -> Mesh:
    """A point cloud has no `faces`."""
    path = path.expanduser()
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        cause = "is not an OBJ, PLY, STL or GLB file" if path.exists() else "does not exist"
        raise UserError(f"{flag} {path} {cause}. Give a mesh in one of {', '.join(SUFFIXES)}.")
    try:
        vertices, polygons = _parse(path)
        vertices = np.asarray(vertices, np.float64)
        faces = triangulate(vertices, polygons)
    except UserError:
        raise
    except Exception as error:  # the library's readers fail in many ways
        raise UserError(f"Cannot read the mesh {path} ({type(error).__name__}: {error}). Export it again.") from None
    if not len(faces) and may_be_cloud and vertices.ndim == 2 and np.isfinite(vertices).all(1).any():
        return Mesh(torch.from_numpy(vertices[np.isfinite(vertices).all(1)]))
    if not len(faces):
        raise UserError(f"{path} has no faces. If it is a point cloud, make a mesh of it first.")
    vertices, faces = weld(vertices, faces)
    if not len(faces):
        raise UserError(f"{path} has no face with an area. Export it again.")
    return Mesh(torch.from_numpy(vertices), torch.from_numpy(orient(vertices, faces)))


def _parse(path: Path) -> tuple[Any, Any]:
    kind = path.suffix.lower()
    if kind == ".obj":
        return _parse_obj(read_text(path, MOST_MIB, "a mesh"))
    if kind == ".ply":
        return read_ply(path)
    content = read_bytes(path, MOST_MIB, "a mesh")
    if kind == ".glb":
        return parse_glb(content)
    if len(content) != 84 + 50 * int.from_bytes(content[80:84], "little"):  # the length of a binary one
        content = read_text(path, MOST_MIB, "a mesh").replace("\r", "\n").encode()
    trimesh = import_extra("trimesh", "mesh", "Reading a mesh")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "string or file could not be read")  # NumPy before 2.3 would stop there
        mesh = trimesh.load_scene(io.BytesIO(content), "stl", process=False).to_mesh()
    return mesh.vertices, mesh.faces


def _parse_obj(text: str) -> tuple[Any, Any]:
    """Only positions and faces. trimesh takes a negative index from the file's end, not from its own line."""
    vertices: list[list[float]] = []
    polygons: list[list[int]] = []
    for number, line in enumerate(re.sub(r"\\\r?\n", " ", text).splitlines(), 1):
        kind, *values = line.partition("#")[0].split() or [""]
        if kind == "surf":
            raise ValueError(f"line {number} is a free-form surface, and only polygons are supported")
        if "\\x" in kind:  # if it is a vertex, passing over it would shift every later index
            raise ValueError(f"line {number}, {line[:60]!r}, begins with a byte that is not UTF-8")
        try:
            if kind == "v":
                vertices.append([float(values[axis]) for axis in range(3)])
            elif kind == "f":
                indices = [int(value.partition("/")[0]) for value in values]
                polygons.append([index + len(vertices) if index < 0 else index - 1 for index in indices])
        except (ValueError, IndexError):
            raise ValueError(f"line {number}, {line[:60]!r}, is not a vertex or a face") from None
    return vertices, polygons
