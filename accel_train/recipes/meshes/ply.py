"""Read the vertices and polygons of a PLY file, ASCII or binary. trimesh takes all faces to be like the first."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from accel_train import UserError
from accel_train.recipes.text_files import read_bytes, read_text

MOST_MIB = 1024
TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
BYTE_ORDERS: dict[str, Any] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class Property(NamedTuple):
    name: str
    dtype: Any
    length_dtype: Any
    """None unless it is a list."""


def read_elements(path: Path, most_mib: int, what: str) -> tuple[dict[str, dict[str, Any]], str]:
    """Each element's columns by name, and the header."""
    content = read_bytes(path, most_mib, what)
    if b"format binary" not in content[:4096]:
        content = read_text(path, most_mib, what).encode()
    try:
        elements = _parse(content.removeprefix(b"\xef\xbb\xbf").lstrip())
    except (ValueError, KeyError, IndexError, TypeError, OverflowError) as error:
        raise UserError(
            f"Cannot read the PLY file {path} ({type(error).__name__}: {error}). Export it again."
        ) from None
    return elements, content[: content.find(b"end_header")].decode(errors="replace")


def read_ply(path: Path) -> tuple[Any, Any]:
    """(V, 3) in float64, and the polygons: an array if all have equally many corners, else a list."""
    elements, _ = read_elements(path, MOST_MIB, "a mesh")
    try:
        vertices = np.stack([elements["vertex"][axis] for axis in "xyz"], axis=1).astype(np.float64)
    except (KeyError, ValueError):
        raise UserError(
            f"Cannot read the PLY file {path}: it has no vertices with x, y and z. Export it again."
        ) from None
    faces = elements.get("face", {})
    polygons = faces.get("vertex_indices", faces.get("vertex_index", []))
    for strips in elements.get("tristrips", {}).get("vertex_indices", []):
        polygons = [*polygons, *_triangles_of(strips)]
    return vertices, polygons


def _parse(content: bytes) -> dict[str, dict[str, Any]]:
    end = re.search(rb"(?<=[\r\n])end_header[ \t]*(\r\n|\n|\r)", content)
    if not content.startswith(b"ply") or not end:
        raise ValueError("it has no header")
    kind, layout = "", list[tuple[str, int, list[Property]]]()
    lines = [line.decode(errors="backslashreplace") for line in content[: end.start()].splitlines()]
    for keyword, *words in filter(None, map(str.split, lines)):
        if keyword == "format":
            kind = words[0]
        elif keyword == "element":
            layout.append((words[0], int(words[1]), []))
        elif keyword == "property":
            length = _dtype(words[1], kind) if words[0] == "list" else None
            layout[-1][2].append(Property(words[-1], _dtype(words[-2], kind), length))
    # Text becomes doubles, so that one reader serves both.
    body: Any = np.array(content[end.end() :].split(), np.float64) if kind == "ascii" else content[end.end() :]
    elements, offset = {}, 0
    for name, count, properties in layout:
        elements[name], offset = (
            _read_element(body, offset, count, properties) if count and properties else ({}, offset)
        )
    return elements


def _dtype(name: str, kind: str) -> Any:
    return np.dtype("f8" if kind == "ascii" else TYPES.get(name, name)).newbyteorder(BYTE_ORDERS[kind])


def _read_element(body: Any, start: int, count: int, properties: list[Property]) -> tuple[dict[str, Any], int]:
    """The columns, and where the element ends. All rows at once if their lists are as long as the first one's."""
    first, _ = _read_row(body, start, properties)
    fields: list[Any] = []
    for name, dtype, length_dtype in properties:
        if length_dtype is not None:
            fields.append((f"{name} length", length_dtype))
        fields.append((name, dtype, first[name].shape))
    row = np.dtype(fields)
    if start + count * row.itemsize <= memoryview(body).nbytes:
        table = np.frombuffer(body, row, count, start)
        if all(
            (table[f"{p.name} length"] == len(first[p.name])).all() for p in properties if p.length_dtype is not None
        ):
            return {p.name: table[p.name] for p in properties}, start + table.nbytes
    rows = []
    for _ in range(count):
        values, start = _read_row(body, start, properties)
        rows.append(values)
    return {p.name: [values[p.name] for values in rows] for p in properties}, start


def _read_row(body: Any, offset: int, properties: list[Property]) -> tuple[dict[str, Any], int]:
    row = {}
    for name, dtype, length_dtype in properties:
        length = 1
        if length_dtype is not None:
            length, offset = (
                max(0, int(np.frombuffer(body, length_dtype, 1, offset)[0])),
                offset + length_dtype.itemsize,
            )
        values = np.frombuffer(body, dtype, length, offset)
        row[name], offset = values[0] if length_dtype is None else values, offset + values.nbytes
    return row, offset


def _triangles_of(strips: Any) -> list[Any]:
    """Strips end at -1, and every second triangle of one is turned round."""
    triangles = []
    for part in np.split(strips, np.flatnonzero(strips < 0)):
        strip = part[part >= 0]
        triangles += [strip[n : n + 3][:: -1 if n % 2 else 1] for n in range(len(strip) - 2)]
    return triangles
