"""Any triangle soup to a signed-distance grid.

Most artists' meshes are not watertight, and many are sheets with no inside, so winding numbers
give empty grids. Here the inside is whatever a flood from outside cannot reach, and every surface
is thickened until it holds a cell's centre.
"""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from muon_dist.dit.data.grids import TRUNCATION, quantize
from muon_dist.dit.data.raster import expand, fragments

FINE = 3  # voxels to a cell; odd, so that a cell's centre is a voxel's
SKIN = 0.72  # cells of thickening: a wire along an axis passes within √½ of a row of centres


def distance_grid(vertices: np.ndarray, faces: np.ndarray, resolution: int) -> np.ndarray:
    """(R, R, R) int8, negative inside, for a mesh that has been fitted to the cube."""
    side = FINE * resolution
    surface = _surface_voxels((vertices + 1) * side / 2 - 0.5, faces, side)
    # Growing the surface by a voxel seals cracks, and growing the outside takes that back.
    labels, _ = ndimage.label(~_grow(surface))
    outside = _grow(labels == labels[0, 0, 0])
    skin = KDTree(np.argwhere(_grow(outside) & ~outside), balanced_tree=False)
    centres = np.moveaxis(np.indices((resolution,) * 3), 0, -1) * FINE + FINE // 2
    cells = skin.query(centres, distance_upper_bound=(TRUNCATION + SKIN) * FINE)[0] / FINE
    middle = slice(FINE // 2, None, FINE)
    return quantize(np.where(outside[middle, middle, middle], cells, -cells) - SKIN)


def _grow(voxels: np.ndarray) -> np.ndarray:
    """Dilate by a 3³ cube. Shifts are several times as fast as scipy's general filters."""
    for axis in range(3):
        before, voxels = np.moveaxis(voxels, axis, 0), voxels.copy()
        after = np.moveaxis(voxels, axis, 0)
        after[1:] |= before[:-1]
        after[:-1] |= before[1:]
    return voxels


def _surface_voxels(points: np.ndarray, faces: np.ndarray, side: int) -> np.ndarray:
    voxels = np.zeros((side,) * 3, bool)
    for axes in ([0, 1, 2], [1, 2, 0], [2, 0, 1]):
        for _, x, y, z in fragments(points[:, axes], faces):
            voxels.transpose(axes)[x, y, z.round().astype(int)] = True
        # Edges too, for wires that are thinner than a voxel and so slip between the scan lines.
        start = points[faces[:, axes[0]]]
        edge = points[faces[:, axes[1]]] - start
        steps = np.ceil(abs(edge).max(1)).astype(int)
        for face, step in expand(steps):
            along = start[face] + edge[face] * (step / steps[face])[:, None]
            voxels[tuple(along.round().astype(int).T)] = True
    return voxels
