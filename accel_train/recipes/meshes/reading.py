"""Read OBJ, PLY, STL and GLB files as one welded triangle mesh, in the file's own coordinates."""

import io
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel_train import Mesh, UserError, import_extra
from accel_train.recipes.decoding import decode_text

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
SUFFIXES = (".obj", ".ply", ".stl", ".glb")


def read_mesh(path: Path, flag: str) -> Mesh:
    trimesh, path = import_extra("trimesh", "mesh", "Reading a mesh"), path.expanduser()
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        cause = "is not an OBJ, PLY, STL or GLB file" if path.exists() else "does not exist"
        raise UserError(f"{flag} {path} {cause}. Give a mesh in one of {', '.join(SUFFIXES)}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{flag} {path} is over 1 GiB, the limit for a mesh. Decimate it first.")
    try:
        vertices, faces = _parse(trimesh, path.read_bytes(), path.suffix.lower()[1:])
    except Exception as error:  # the library's readers fail in many ways
        raise UserError(f"Cannot read the mesh {path} ({type(error).__name__}: {error}). Export it again.") from None
    if not len(faces):
        raise UserError(f"{path} has no faces. If it is a point cloud, make a mesh of it first.")
    if faces.min() < 0 or faces.max() >= len(vertices) or not np.isfinite(vertices[faces]).all():
        raise UserError(f"{path} has faces whose vertices are missing or not finite. Export it again.")
    return _welded(trimesh, vertices, faces)


def _parse(trimesh: Any, content: bytes, kind: str) -> tuple[Any, Any]:
    if kind == "obj":
        return _parse_obj(content)
    if kind != "glb":
        content = content.removeprefix(b"\xef\xbb\xbf")
    # From memory, so that no other file is opened, whatever this one names.
    mesh = trimesh.load_scene(io.BytesIO(content), file_type=kind, process=False, skip_materials=True).to_mesh()
    return np.asarray(mesh.vertices, np.float64), np.asarray(mesh.faces, np.int64)


def _parse_obj(content: bytes) -> tuple[Any, Any]:
    """Only positions and faces. trimesh takes a negative index from the file's end, not from its own line."""
    text = decode_text(content)
    vertices: list[list[float]] = []
    polygons: list[list[int]] = []
    for number, line in enumerate(re.sub(r"\\\r?\n", " ", text).splitlines(), 1):
        kind, *values = line.partition("#")[0].split() or [""]
        try:
            if kind == "v":
                vertices.append([float(values[axis]) for axis in range(3)])
            elif kind == "f":
                indices = [int(value.partition("/")[0]) for value in values]
                polygons.append([index + len(vertices) if index < 0 else index - 1 for index in indices])
        except (ValueError, IndexError):
            raise ValueError(f"line {number}, {line[:60]!r}, is not a vertex or a face") from None
    # Fans. Over a concave polygon their triangles overlap with opposite signs, which leaves the inside right.
    faces = [[polygon[0], *polygon[n : n + 2]] for polygon in polygons for n in range(1, len(polygon) - 1)]
    return np.array(vertices, np.float64), np.array(faces, np.int64)


def _welded(trimesh: Any, vertices: Any, faces: Any) -> Mesh:
    """Texture seams and STL repeat vertices. Welded, the faces know their neighbours and can agree on an outside."""
    corners = vertices[faces.reshape(-1)]
    cells = np.round((corners - corners.min(0)) / (np.ptp(corners, axis=0).max() or 1) * 1e7).astype(np.int64)
    _, firsts, numbers = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    mesh = trimesh.Trimesh(corners[firsts], numbers.reshape(-1, 3), process=False)
    mesh.update_faces((mesh.faces != np.roll(mesh.faces, 1, axis=1)).all(1))
    if not len(mesh.faces):
        raise UserError("The mesh has no face with an area. Export it again.")
    if not mesh.is_winding_consistent:
        trimesh.repair.fix_winding(mesh)
    return Mesh(torch.from_numpy(np.array(mesh.vertices)), torch.from_numpy(np.array(mesh.faces)))
