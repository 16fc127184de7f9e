"""A triangle mesh, generated or read from a file, as flat triangles glued along edges."""

import io
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh
from scipy import sparse

SUFFIXES = (".obj", ".off", ".ply", ".stl", ".glb")
TRIANGLES_PER_QUAD = 8  # sets the unit of length, so that the file's own does not matter


@dataclass(frozen=True)
class Surface:
    """Corner c = 3·face + k is also the half-edge from that corner to the face's next."""

    corners: np.ndarray  # (F, 3) complex: each triangle laid flat, counter-clockwise
    glued: np.ndarray  # (2, E): the two half-edges of each inner edge

    @property
    def sides(self) -> np.ndarray:
        return np.roll(self.corners, -1, axis=1) - self.corners  # (F, 3)

    @property
    def ends(self) -> np.ndarray:
        """(2 faces, 2 ends, E): the corners at both ends of each inner edge, in both its faces."""
        here, there = self.glued
        return np.array([[here, following(here)], [following(there), there]])

    def fans(self, edges: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Number the corners that meet across `edges` alike. Across all, those are the vertices."""
        return components(*self.ends[..., edges].reshape(2, -1), self.corners.size)

    def parts(self) -> np.ndarray:
        return components(*self.glued // 3, len(self.corners))  # (F,)


def following(corner: np.ndarray) -> np.ndarray:
    return corner - corner % 3 + (corner + 1) % 3


def components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    graph = sparse.coo_matrix((np.ones(len(first)), (first, second)), (count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def pebble(subdivisions: int) -> trimesh.Trimesh:
    """A lumpy ellipsoid of 20 · 4^subdivisions triangles, with no symmetry to help a solver."""
    mesh = trimesh.creation.icosphere(subdivisions)
    x, y, z = mesh.vertices.T
    radius = 1 + 0.15 * np.sin(3 * x + 1) * np.cos(2 * y - 0.5) + 0.1 * np.sin(4 * z + x)
    mesh.vertices = mesh.vertices * radius[:, None] * (1.3, 1, 0.8)
    return mesh


def read_mesh(path: Path) -> trimesh.Trimesh:
    """All the parts of the file, with polygons split into triangles."""
    kind = path.suffix.lower()
    if kind not in SUFFIXES:
        raise ValueError(f"a mesh's name must end in one of {', '.join(SUFFIXES)}")
    data = path.read_bytes()
    if kind in (".obj", ".off"):  # trimesh skips a line after a byte-order mark, tab or indent
        lines = data.decode("utf-8-sig", errors="replace").splitlines()
        data = "\n".join(" ".join(line.partition("#")[0].split()) for line in lines).encode()
    logging.getLogger("trimesh").setLevel(logging.CRITICAL)
    try:
        mesh = trimesh.load(
            io.BytesIO(data), kind[1:], force="mesh", process=False, skip_materials=True
        )
        assert isinstance(mesh, trimesh.Trimesh)
        return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    except Exception as error:  # trimesh's parsers raise whatever they run into
        raise ValueError(f"not a readable {kind} file ({error!r})") from error


def glue(mesh: trimesh.Trimesh) -> Surface:
    """Weld the mesh. An edge stays open unless exactly two faces, wound alike, share it."""
    if not len(mesh.faces):
        raise ValueError("it has no faces")
    if mesh.faces.min() < 0 or mesh.faces.max() >= len(mesh.vertices):
        raise ValueError("a face names a vertex that is not there")
    points = mesh.triangles.reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError("some of its coordinates are not finite")
    points = (points - points.min(0)) / (np.ptp(points, axis=0).max() or 1)
    mesh = trimesh.Trimesh(points, np.arange(len(points)).reshape(-1, 3))  # merges duplicates
    mesh.update_faces(mesh.unique_faces() & mesh.nondegenerate_faces())
    if not len(mesh.faces):
        raise ValueError("its faces have no area")
    trimesh.repair.fix_winding(mesh)

    glued = trimesh.grouping.group_rows(mesh.edges_sorted, require_count=2).reshape(-1, 2)
    glued = np.sort(glued[mesh.edges[glued[:, 0], 0] != mesh.edges[glued[:, 1], 0]], axis=1)
    spokes = mesh.triangles - mesh.triangles[:, :1]  # (F, 3, 3)
    axis = trimesh.unitize(spokes[:, 1:2].reshape(-1, 3))[:, None]
    flat = (spokes * axis).sum(2) + 1j * np.linalg.norm(np.cross(axis, spokes), axis=2)
    scale = np.sqrt(len(flat) / TRIANGLES_PER_QUAD / mesh.area)
    return Surface(flat * scale, glued[np.argsort(glued[:, 0])].T.astype(int))
