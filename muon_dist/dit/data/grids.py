"""The convention that pairs a view with a distance grid, and the store of such pairs.

A shape stands with Y up, centred in the cube [-1, 1]³. It is seen from all round, but a picture
does not say which side is the front, so the grid that goes with a view is turned by quarters until
the camera lies between its +Z and +X faces. Turns and mirror images are exact, and make eight
training shapes of one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from muon_dist.dit.data.images import frame
from muon_dist.dit.data.raster import camera, visible_faces
from muon_dist.dit.data.spec import Spec
from muon_dist.dit.data.tokens import patchify, token_side

FILL = 0.85  # the share of the cube's side that a shape's longest side takes
TRUNCATION = 2.0  # cells from the surface at which a grid reaches ±1
AZIMUTHS, ELEVATIONS = (15.0, 75.0), (10.0, 35.0)  # degrees
LIGHT = np.array([-0.35, 0.62, 0.7])  # in camera axes


def fit_cube(vertices: np.ndarray) -> tuple[np.ndarray, float]:
    """The centre and unit for which (vertices - centre) / unit sits in the cube."""
    low, high = vertices.min(0), vertices.max(0)
    return (low + high) / 2, float((high - low).max()) / (2 * FILL)


def cell_centres(resolution: int) -> np.ndarray:
    return (np.arange(resolution) + 0.5) * 2 / resolution - 1


def quantize(cells: np.ndarray) -> np.ndarray:
    """Signed distances, in cells, to a stored int8 grid. No value is zero, so each has a side."""
    steps = np.clip(np.abs(cells) * 127 / TRUNCATION, 1, 127).round()
    return np.copysign(steps, cells).astype(np.int8)


def turn(grid: np.ndarray, quarters: int) -> np.ndarray:
    """The grid as it must lie for a view that was rendered `quarters` turns further round."""
    return np.rot90(grid, quarters, axes=(0, 2))


def render(
    vertices: np.ndarray, faces: np.ndarray, quarters: int, size: int, rng: np.random.Generator
) -> np.ndarray:
    """(2, size, size) uint8: a matte grey view from a random place in the given quadrant."""
    vertices = vertices @ camera(rng.uniform(*AZIMUTHS) + 90 * quarters, rng.uniform(*ELEVATIONS)).T
    seen = visible_faces(vertices, faces, 2 * size)
    hit = seen >= 0
    shown = np.flatnonzero(np.bincount(seen[hit], minlength=1))
    a, b, c = vertices[faces[shown].T]
    normals = np.cross(b - a, c - a)
    # Artists' meshes are wound either way, so every face is turned to the viewer.
    lit = normals @ LIGHT / np.copysign(np.linalg.norm(normals, axis=1) + 1e-30, normals[:, 2])
    shades = np.zeros(len(faces) + 1, np.uint8)  # the last is the background's
    shades[shown] = 60 + 190 * lit.clip(0)
    return frame(Image.fromarray(np.dstack([shades[seen], hit * np.uint8(255)])), size, channels=2)


def grid_spec(resolution: int, image_size: int, patch: int | None) -> Spec:
    patch = patch or resolution // 4
    return Spec("grid", patch**3, token_side(resolution, patch), patch, image_size, 2)


@dataclass(frozen=True)
class GridStore:
    """Objects with `renders` views each, view v from quadrant v mod 4, and their mirror images."""

    names: Sequence[str]
    spec: Spec
    renders: int
    read_grid: Callable[[int], np.ndarray]
    read_render: Callable[[int, int], np.ndarray]

    def views(self, item: int) -> int:
        return 2 * self.renders

    def image(self, item: int, view: int) -> np.ndarray:
        image = self.read_render(item, view % self.renders)
        return image[..., ::-1] if view >= self.renders else image

    def tokens(self, item: int, view: int) -> tuple[np.ndarray, np.ndarray]:
        grid = turn(self.read_grid(item), view % self.renders)
        if view >= self.renders:  # the one mirror that keeps the camera in its quadrant
            grid = grid.swapaxes(0, 2)
        tokens, coords = patchify(grid[None], self.spec.patch)
        return tokens / np.float32(127), coords
