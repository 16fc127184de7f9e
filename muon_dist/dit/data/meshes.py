"""One mesh file to its grid and views."""

import io
import logging
import re
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import trimesh

from muon_dist.dit.data.grids import fit_cube, render
from muon_dist.dit.data.polygons import read_obj, read_off
from muon_dist.dit.data.voxels import distance_grid
from muon_dist.dit.errors import InputError

SUFFIXES = (".obj", ".glb", ".ply", ".stl", ".off")
MAX_BYTES, MAX_FACES = 2**30, 20_000_000


@dataclass(frozen=True)
class Recipe:
    """The settings of one `prepare`."""

    resolution: int
    image_size: int
    views: int
    up: str


def read_mesh(path: Path, up: str = "y") -> tuple[np.ndarray, np.ndarray]:
    """Vertices fitted to the cube with Y up, and triangles: all the parts of the file's scene."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"larger than the limit of {MAX_BYTES:,} bytes")
    kind, data = path.suffix.lower()[1:], path.read_bytes()
    if not data:
        raise InputError("the file is empty")
    reader = {"obj": read_obj, "off": read_off}.get(kind, partial(_read_scene, kind))
    vertices, faces = reader(data)
    if not len(faces):
        raise InputError("it has no faces, or is cut short")
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise InputError("a face names a vertex that is not there")
    used, faces = np.unique(faces, return_inverse=True)  # a stray vertex must not set the scale
    vertices, faces = vertices[used], faces.reshape(-1, 3)
    if not np.isfinite(vertices).all():
        raise InputError("some of its coordinates are not finite")
    if up == "z" and kind != "glb":  # glTF is always Y-up
        vertices = vertices[:, [1, 2, 0]]
    centre, unit = fit_cube(vertices)
    vertices = (vertices - centre) / (unit or 1)
    if trimesh.triangles.area(vertices[faces]).sum() < 1e-9:
        raise InputError("its faces have no area")
    return vertices, faces


def _read_scene(kind: str, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    if kind == "ply":  # trimesh fails on a comment that is not UTF-8
        header, end, body = data.partition(b"end_header")
        data = header.decode("ascii", errors="ignore").encode() + end + body
    logging.getLogger("trimesh").setLevel(logging.CRITICAL)  # it logs tracebacks about materials
    # From memory, so that no file that the mesh names is opened.
    scene = trimesh.load(io.BytesIO(data), kind, force="scene", process=False, skip_materials=True)
    assert isinstance(scene, trimesh.Scene)
    nodes = (scene.graph[node] for node in scene.graph.nodes_geometry)
    parts = [(scene.geometry[name], transform) for transform, name in nodes]
    parts = [part for part in parts if len(getattr(part[0], "faces", ()))]
    count = sum(len(mesh.faces) for mesh, _ in parts)
    if count > MAX_FACES:  # a small scene can hold one part any number of times
        raise InputError(f"more than the limit of {MAX_FACES:,} faces")
    promised = kind == "ply" and re.search(rb"element\s+face\s+(\d+)", header)
    if promised and count < int(promised[1]):
        raise InputError(f"it ends after {count} of its {int(promised[1])} faces")
    if b"KHR_draco_mesh_compression" in data and not all(m.vertices.any() for m, _ in parts):
        raise InputError("it is Draco-compressed: export it without compression")
    return trimesh.util.append_faces(
        [np.array(mesh.vertices) @ to[:3, :3].T + to[:3, 3] for mesh, to in parts],
        [np.array(mesh.faces) for mesh, _ in parts],
    )


def make_record(path: Path, name: str, recipe: Recipe) -> bytes:
    """The int8 grid and then the uint8 views, as they are stored."""
    vertices, faces = read_mesh(path, recipe.up)
    rng = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    views = [render(vertices, faces, view, recipe.image_size, rng) for view in range(recipe.views)]
    return distance_grid(vertices, faces, recipe.resolution).tobytes() + np.stack(views).tobytes()
