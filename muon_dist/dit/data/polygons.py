"""The geometry in OBJ and OFF files.

trimesh misreads ordinary files of both kinds without a word: it counts an OBJ's negative indices
from the end of the file, fills the notch of a concave polygon and accepts half an OFF.
"""

import io
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from muon_dist.dit.errors import InputError


def read_obj(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    numbers, polygons = array("d"), []
    for key, *words in _lines(data):
        if key == "v":
            x, y, z = map(float, words[:3])
            numbers.extend((x, y, z))
        elif key == "f":
            corners = (int(word.partition("/")[0]) for word in words)
            polygons.append([i - 1 if i >= 0 else len(numbers) // 3 + i for i in corners])
    return _triangulate(np.reshape(numbers, (-1, 3)), polygons)


def read_off(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    lines = _lines(data.partition(b"OFF")[2])  # ModelNet has the counts on the keyword's line
    points, faces = map(int, next(lines, ["0", "0"])[:2])
    vertices = np.array([words[:3] for words in islice(lines, points)], float)
    polygons = [list(map(int, words[: int(count)])) for count, *words in islice(lines, faces)]
    if len(polygons) < faces:
        raise InputError(f"it ends after {len(polygons)} of its {faces} faces")
    return _triangulate(vertices, polygons)


def _lines(data: bytes) -> Iterator[list[str]]:
    """The words of each line that has any, less comments. Only the ASCII matters."""
    words: list[str] = []
    for line in io.TextIOWrapper(io.BytesIO(data), "ascii", errors="ignore"):
        words += line.partition("#")[0].split()
        if words and words[-1] == "\\":
            words.pop()
        elif words:
            yield words
            words = []


def _triangulate(
    vertices: np.ndarray, polygons: Iterable[list[int]]
) -> tuple[np.ndarray, np.ndarray]:
    corners, fours = array("q"), array("q")
    for polygon in polygons:
        if len(polygon) == 4:
            fours.extend(polygon)
            continue
        if len(polygon) > 4:
            polygon = _clip_ears(vertices[polygon], polygon, corners)
        for i in range(2, len(polygon)):
            corners.extend((polygon[0], polygon[i - 1], polygon[i]))
    quads = np.reshape(fours, (-1, 4))  # too common to clip one by one
    a, b, c, d = vertices[quads.T]
    folded = (np.cross(b - a, c - a) * np.cross(c - a, d - a)).sum(1) < 0
    halves = np.where(folded[:, None], quads[:, [1, 2, 3, 1, 3, 0]], quads[:, [0, 1, 2, 0, 2, 3]])
    return vertices, np.append(corners, halves).reshape(-1, 3)


def _clip_ears(points: np.ndarray, polygon: list[int], corners: array) -> list[int]:
    """Cut triangles off a polygon into `corners` until the rest, which is returned, is convex."""
    points = points - points[0]
    flat = points @ np.linalg.eigh(points.T @ points)[1][:, 1:] @ (1, 1j)  # in its plane
    if (flat.conj() * np.roll(flat, -1)).imag.sum() < 0:
        flat = flat.conj()  # anticlockwise
    while len(polygon) > 3:
        before, after = np.roll(flat, 1), np.roll(flat, -1)
        bend = ((flat - before).conj() * (after - flat)).imag
        dents = flat[bend < 0]
        for i in np.flatnonzero(bend >= 0) if len(dents) else ():
            ear = np.array([before[i], flat[i], after[i]])[:, None]
            inside = (((ear[[1, 2, 0]] - ear).conj() * (dents - ear)).imag >= 0) & (dents != ear)
            if not inside.all(0).any():
                corners.extend((polygon[i - 1], polygon[i], polygon[(i + 1) % len(polygon)]))
                polygon, flat = polygon[:i] + polygon[i + 1 :], np.delete(flat, i)
                break
        else:
            break
    return polygon
