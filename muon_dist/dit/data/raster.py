"""Triangles to pixels in NumPy, so that nothing needs OpenGL, a display or an x86 ray tracer."""

from collections.abc import Iterator

import numpy as np

CHUNK = 2**20  # fragments in flight, which bounds the memory whatever the mesh
CAMERA_DISTANCE = 6.0  # from the centre of the cube [-1, 1]³: the perspective of a product photo


def expand(counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Every (i, j) with j < counts[i], as two arrays, about CHUNK pairs at a time."""
    ends = np.cumsum(counts)
    cuts = np.searchsorted(ends, np.arange(CHUNK, counts.sum(), CHUNK))
    for rows in np.split(np.arange(len(counts)), cuts):
        owner = np.repeat(rows, counts[rows])
        if len(owner):
            first = ends[owner] - counts[owner]
            yield owner, np.arange(len(owner)) + first[0] - first


def fragments(points: np.ndarray, faces: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Scan-convert: (face, x, y, z) wherever a triangle covers a point of whole x and y."""
    rows = np.ceil(points[:, 1]).astype(np.int32)[faces.T]
    ids = np.flatnonzero((rows[0] != rows[1]) | (rows[0] != rows[2]))
    faces = faces[ids]
    faces = np.take_along_axis(faces, np.argsort(points[faces, 1], axis=1), axis=1)
    low, middle, high = points[faces.T]  # (F, 3) each, by rising y
    first = np.ceil(low[:, 1])
    for face, row in expand((np.ceil(high[:, 1]) - first).astype(int)):
        y, a, b, c = first[face] + row, low[face], middle[face], high[face]
        lower = (y < b[:, 1])[:, None]
        one, other = _cut(a, c, y), _cut(np.where(lower, a, b), np.where(lower, b, c), y)
        left = np.ceil(np.minimum(one[:, 0], other[:, 0]))
        width = np.ceil(np.maximum(one[:, 0], other[:, 0])) - left
        slope = (other[:, 2] - one[:, 2]) / np.where(width > 0, other[:, 0] - one[:, 0], 1)
        depth = one[:, 2] + (left - one[:, 0]) * slope
        face, left, y = ids[face], left.astype(int), y.astype(int)
        for span, step in expand(width.astype(int)):
            yield face[span], left[span] + step, y[span], depth[span] + step * slope[span]


def _cut(start: np.ndarray, end: np.ndarray, y: np.ndarray) -> np.ndarray:
    edge = end - start
    return start + edge * ((y - start[:, 1]) / edge[:, 1])[:, None]


def camera(azimuth: float, elevation: float) -> np.ndarray:
    """Rows: right, up and towards the viewer. Y is up; degrees of azimuth run from +Z to +X."""
    a, e = np.radians([azimuth, elevation])
    sa, ca, se, ce = np.sin(a), np.cos(a), np.sin(e), np.cos(e)
    return np.array([[ca, 0, -sa], [-sa * se, ce, -ca * se], [sa * ce, se, ca * ce]])


def visible_faces(
    vertices: np.ndarray, faces: np.ndarray, size: int, reach: float | None = None
) -> np.ndarray:
    """(size, size) index of the nearest face at each pixel, or -1. Vertices are in camera axes.

    The picture spans ±reach, or by default fits the mesh exactly.
    """
    nearness = CAMERA_DISTANCE / (CAMERA_DISTANCE - vertices[:, 2])  # linear across the screen
    x, y = vertices[:, 0] * nearness, -vertices[:, 1] * nearness
    if reach is None:
        x, y = x - (x.min() + x.max()) / 2, y - (y.min() + y.max()) / 2
        reach = max(x.max(), y.max())
    points = np.stack([x / reach, y / reach, nearness], axis=1)
    points[:, :2] = (points[:, :2] + 1) * size / 2 - 0.5
    nearest = np.full(size * size, -1)  # depth in the high bits and the face in the low ones
    for face, column, row, depth in fragments(points, faces):
        shown = (np.minimum(row, column) >= 0) & (np.maximum(row, column) < size)
        packed = (depth * 2**24).astype(int) << 32 | face
        np.maximum.at(nearest, (row * size + column)[shown], packed[shown])
    return nearest.astype(np.int32).reshape(size, size)
