"""Furniture and tableware made of boxes and round parts, so that a first run needs no download."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import trimesh

from muon_dist.dit.data.grids import (
    GridStore,
    cell_centres,
    fit_cube,
    grid_spec,
    quantize,
    render,
    turn,
)

RESOLUTION, IMAGE_SIZE = 16, 32
SEGMENTS = 16  # of a round part's mesh
Draw = Callable[[float, float], float]
Vector = tuple[float, float, float]


@dataclass(frozen=True)
class Part:
    """A convex or ring-shaped solid, as a mesh to render and as its signed distance."""

    vertices: np.ndarray
    faces: np.ndarray
    distance: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


_CUBE = trimesh.creation.box((2, 2, 2))
_CUBE_MESH = np.array(_CUBE.vertices), np.array(_CUBE.faces)


def _slabs(*gaps: np.ndarray) -> np.ndarray:
    """The distance to where perpendicular slabs meet, from the distance to each."""
    outside = np.sqrt(sum(np.maximum(gap, 0) ** 2 for gap in gaps))
    return outside + np.minimum(np.maximum.reduce(np.broadcast_arrays(*gaps)), 0)


def box(centre: Vector, half: Vector) -> Part:
    def distance(*point: np.ndarray) -> np.ndarray:
        return _slabs(*(abs(p - c) - h for p, c, h in zip(point, centre, half, strict=True)))

    return Part(_CUBE_MESH[0] * half + centre, _CUBE_MESH[1], distance)


def _lathe(outline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mesh of a closed outline of (radius, y) points, turned about Y."""
    angles = np.linspace(0, 2 * np.pi, SEGMENTS, endpoint=False)
    radius, y = outline.T[:, :, None]
    vertices = np.dstack([radius * np.cos(angles), y + 0 * angles, radius * np.sin(angles)])
    a = np.arange(len(outline) * SEGMENTS).reshape(-1, SEGMENTS)
    b, c, d = np.roll(a, 1, 0), np.roll(a, (1, 1), (0, 1)), np.roll(a, 1, 1)
    return vertices.reshape(-1, 3), np.dstack([a, b, c, a, c, d]).reshape(-1, 3)


def drum(bottom: float, top: float, radius: float, taper: float = 0, wall: float = 0) -> Part:
    """An upright cylinder, narrower at the top by `taper`, and a tube if it has a wall."""
    slope = taper / (top - bottom)

    def distance(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
        side = np.hypot(x, z) - radius + slope * (y - bottom)
        side = np.maximum(side, -side - wall) if wall else side
        return _slabs(side / np.hypot(1, slope), np.maximum(bottom - y, y - top))

    outer = [(radius, bottom), (radius - taper, top)]
    inner = [(r - wall if wall else 0, y) for r, y in reversed(outer)]
    return Part(*_lathe(np.array(outer + inner)), distance)


def hoop(shift: float, radius: float, thickness: float) -> Part:
    """A torus standing in the XY plane, `shift` along X."""

    def distance(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
        return np.hypot(np.hypot(x - shift, y) - radius, z) - thickness

    angles = np.linspace(0, 2 * np.pi, 10, endpoint=False)
    outline = np.stack([radius + thickness * np.cos(angles), thickness * np.sin(angles)], axis=1)
    vertices, faces = _lathe(outline)
    return Part(vertices[:, [0, 2, 1]] + (shift, 0, 0), faces, distance)


def table_on_legs(x: float, z: float, height: float, leg: float, top: float) -> list[Part]:
    """A board of half-sides x and z whose upper face is at y = 0."""
    legs = [
        box((i * (x - leg), -height / 2, k * (z - leg)), (leg, height / 2, leg))
        for i, k in product((-1, 1), repeat=2)
    ]
    return [box((0, -top, 0), (x, top, z)), *legs]


def chair(u: Draw) -> list[Part]:
    x, z, back, leg = u(0.5, 0.7), u(0.5, 0.65), u(0.42, 0.58), u(0.13, 0.17)
    rest = box((0, back, leg - z), (x, back, leg))
    return [*table_on_legs(x, z, u(0.85, 1.1), leg, u(0.14, 0.19)), rest]


def table(u: Draw) -> list[Part]:
    return table_on_legs(1, u(0.6, 1), u(1, 1.5), u(0.13, 0.19), u(0.13, 0.19))


def round_table(u: Draw) -> list[Part]:
    height = u(1.2, 1.8)
    stem = drum(0, height, u(0.2, 0.3))
    return [drum(height - u(0.26, 0.36), height, 1), stem, drum(0, 0.28, u(0.5, 0.7))]


def sofa(u: Draw) -> list[Part]:
    z, seat, back, arm, side = u(0.45, 0.8), u(0.2, 0.28), u(0.5, 0.7), u(0.36, 0.44), u(0.14, 0.2)
    arms = [box((i * (1 - side), arm, 0), (side, arm, z)) for i in (-1, 1)]
    return [box((0, seat, 0), (1, seat, z)), box((0, back, side - z), (1, back, side)), *arms]


def mug(u: Draw) -> list[Part]:
    y, radius, wall = u(0.7, 0.95), u(0.62, 0.78), u(0.26, 0.32)
    handle = hoop(radius + 0.18, u(0.4, 0.48), 0.16)
    return [drum(-y, y, radius, wall=wall), drum(-y, 0.3 - y, radius), handle]


def ring(u: Draw) -> list[Part]:
    return [hoop(0, 1, u(0.24, 0.45))]


def lamp(u: Draw) -> list[Part]:
    neck, radius = u(0.95, 1.3), u(0.6, 0.85)
    shade = drum(neck, 2, radius, taper=radius * u(0.3, 0.55))
    return [shade, drum(0, neck, u(0.16, 0.22)), drum(0, 0.28, u(0.42, 0.6))]


def bottle(u: Draw) -> list[Part]:
    shoulder, radius, neck = u(0.8, 1.2), u(0.42, 0.65), u(0.17, 0.24)
    slope = drum(shoulder, shoulder + u(0.25, 0.45), radius, taper=radius - neck)
    return [drum(0, shoulder, radius), slope, drum(shoulder, 2, neck)]


FAMILIES = (chair, table, mug, ring, sofa, lamp, round_table, bottle)


def make_shape(index: int) -> tuple[np.ndarray, np.ndarray]:
    """The grid and the view of the shape with this number."""
    rng = np.random.default_rng(index)
    parts = FAMILIES[index % len(FAMILIES)](rng.uniform)
    vertices = np.concatenate([part.vertices for part in parts])
    starts = np.cumsum([0] + [len(part.vertices) for part in parts[:-1]])
    faces = np.concatenate([part.faces + n for part, n in zip(parts, starts, strict=True)])
    centre, unit = fit_cube(vertices)
    point = np.ix_(*(cell_centres(RESOLUTION) * unit + centre[:, None]))
    distance = np.minimum.reduce([part.distance(*point) for part in parts])
    quarters = int(rng.integers(4))
    grid = turn(quantize(distance / unit * RESOLUTION / 2), quarters)
    return grid, render((vertices - centre) / unit, faces, quarters, IMAGE_SIZE, rng)


def open_procedural(objects: int, patch: int | None) -> GridStore:
    spec = grid_spec(RESOLUTION, IMAGE_SIZE, patch)
    shapes = [make_shape(index) for index in range(objects)]
    names = [f"shape-{index}" for index in range(objects)]
    return GridStore(names, spec, 1, lambda item: shapes[item][0], lambda item, _: shapes[item][1])
