"""From polygons as modelling tools export them to triangles that agree on an inside."""

from collections import defaultdict
from typing import Any

import numpy as np

from accel_train import import_extra


def triangulate(vertices: Any, polygons: Any) -> Any:
    """(F, 3). A convex polygon becomes a fan. Over any other one, a fan would cover what is outside it."""
    triangles = [np.zeros((0, 3), np.int64)]
    for group in _grouped_by_corners(polygons):
        group = np.asarray(group).astype(np.int64)
        if group.size and not (group.min() >= 0 and group.max() < len(vertices) and np.isfinite(vertices[group]).all()):
            raise ValueError("it has faces whose vertices are missing or not finite")
        if group.size and group.shape[1] >= 3:
            triangles += _triangles_of(vertices, group)
    return np.concatenate(triangles)


def _grouped_by_corners(polygons: Any) -> list[Any]:
    if isinstance(polygons, np.ndarray):
        return [polygons]
    groups = defaultdict(list)
    for polygon in polygons:
        groups[len(polygon)].append(polygon)
    return list(groups.values())


def _triangles_of(vertices: Any, polygons: Any) -> list[Any]:
    fans = np.stack([polygons[:, [0, n, n + 1]] for n in range(1, polygons.shape[1] - 1)], axis=1)
    if polygons.shape[1] == 3:
        return [polygons]
    spokes = vertices[polygons[:, 1:]] - vertices[polygons[:, :1]]
    areas = np.cross(spokes[:, :-1], spokes[:, 1:])
    normals = areas.sum(1)
    is_fan = ((areas * normals[:, None]).sum(2) >= 0).all(1)
    triangles = [fans[is_fan].reshape(-1, 3)]
    for polygon, normal in zip(polygons[~is_fan], normals[~is_fan], strict=True):
        flat = np.delete(vertices[polygon] - vertices[polygon[0]], np.abs(normal).argmax(), axis=1)
        earcut = import_extra("mapbox_earcut", "mesh", "Reading a mesh with concave polygons")
        ears = polygon[earcut.triangulate_float64(flat, np.array([len(flat)], np.uint32)).reshape(-1, 3)]
        a, b, c = vertices[ears].transpose(1, 0, 2)
        triangles.append(ears if np.cross(b - a, c - a).sum(0) @ normal > 0 else ears[:, ::-1])
    return triangles


def weld(vertices: Any, faces: Any) -> tuple[Any, Any]:
    """Texture seams and STL repeat vertices. Welded, the faces know their neighbours."""
    corners = vertices[faces.reshape(-1)]
    cells = np.round((corners - corners.min(0)) / (np.ptp(corners, axis=0).max() or 1) * 1e7).astype(np.int64)
    _, firsts, numbers = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    faces = numbers.reshape(-1, 3)
    return corners[firsts], faces[(faces != np.roll(faces, 1, axis=1)).all(1)]


def orient(vertices: Any, faces: Any) -> Any:
    """Each face once, and all turned the same way as their neighbours."""
    trimesh = import_extra("trimesh", "mesh", "Reading a mesh")
    _, firsts, copies = np.unique(np.sort(faces, axis=1), axis=0, return_index=True, return_counts=True)
    faces, is_doubled = faces[np.sort(firsts)], (copies % 2 == 0)[np.argsort(firsts)]
    if is_doubled.any():
        faces = faces[~_inner_walls(faces, is_doubled)]
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    if is_doubled.any() or not mesh.is_winding_consistent:
        trimesh.repair.fix_winding(mesh)
    return np.array(mesh.faces)


def _inner_walls(faces: Any, is_doubled: Any) -> Any:
    """A face that is there twice is double-sided, or the wall between two parts: then the rest is closed without it."""
    parts = import_extra("igl", "mesh", "Reading a mesh").vertex_components(faces)[faces[:, 0]]
    open_edges = []
    for is_kept in (np.ones_like(is_doubled), ~is_doubled):
        edges = np.sort(np.stack([faces[is_kept], np.roll(faces[is_kept], 1, axis=1)], axis=2).reshape(-1, 2), axis=1)
        _, firsts, uses = np.unique(edges, axis=0, return_index=True, return_counts=True)
        open_edges.append(np.bincount(parts[is_kept][firsts // 3], uses % 2, parts.max() + 1))
    has_single_faces = np.bincount(parts, ~is_doubled) > 0
    return is_doubled & ((open_edges[1] < open_edges[0]) & has_single_faces)[parts]
