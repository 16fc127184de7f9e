import numpy as np
import pytest
import torch
import trimesh
from scipy import ndimage

from muon_dist.dit.data import raster
from muon_dist.dit.data.grids import GridStore, cell_centres, fit_cube, grid_spec, render
from muon_dist.dit.data.meshes import read_mesh
from muon_dist.dit.data.polygons import read_obj
from muon_dist.dit.data.voxels import SKIN, distance_grid
from muon_dist.dit.errors import InputError
from muon_dist.dit.pictures import to_mesh


def fitted(mesh):
    centre, unit = fit_cube(mesh.vertices)
    return np.array(mesh.vertices - centre) / unit, np.array(mesh.faces)


def solid(path, up="y"):
    return distance_grid(*read_mesh(path, up), 16) < 0


@pytest.mark.parametrize("chunk", [7, 2**20])
def test_rasteriser_matches_ray_casting(chunk, monkeypatch):
    monkeypatch.setattr(raster, "CHUNK", chunk)
    triangles = np.random.default_rng(0).uniform(-1, 1, (12, 3, 3))
    seen = raster.visible_faces(triangles.reshape(-1, 3), np.arange(36).reshape(-1, 3), 24, 0.8)
    eye, steps = np.array([0, 0, raster.CAMERA_DISTANCE]), 0.8 * cell_centres(24)
    a, b, c = triangles.transpose(1, 0, 2)
    for row, column in np.ndindex(24, 24):
        ray = np.tile((steps[column], -steps[row], 0) - eye, (12, 1))
        u, v, t = np.linalg.solve(np.dstack([b - a, c - a, -ray]), (eye - a)[..., None])[..., 0].T
        t[(u < 0) | (v < 0) | (u + v > 1)] = np.inf
        assert seen[row, column] == (t.argmin() if t.min() < np.inf else -1)


def test_grid_is_the_distance_to_a_sphere():
    grid = distance_grid(*fitted(trimesh.creation.icosphere(3)), 32) / 127 * 2
    radius = np.linalg.norm(np.meshgrid(*[cell_centres(32)] * 3), axis=0)
    error = abs(grid - ((radius - 0.85) * 16 - SKIN).clip(-2, 2))  # in cells
    assert error.max() < 0.5 and error[abs(grid) < 2].mean() < 0.2


def test_a_cracked_shell_is_solid_and_a_cup_is_not():
    vertices, faces = fitted(trimesh.creation.box())
    loose = vertices[faces]
    loose = 0.98 * loose + 0.02 * loose.mean(1, keepdims=True)
    assert distance_grid(loose.reshape(-1, 3), np.arange(36).reshape(-1, 3), 16)[8, 8, 8] < 0
    cup = distance_grid(vertices, faces[vertices[faces, 1].min(1) < 0], 16)
    assert cup[8, 8, 8] > 0 and cup[8, :2, 8].min() < 0


@pytest.mark.parametrize("size", [(1, 1, 0), (1, 1e-4, 1e-4)], ids=["sheet", "wire"])
@pytest.mark.parametrize("angle", [0, 0.4, 0.8])
def test_thin_parts_survive_in_one_piece(size, angle):
    mesh = trimesh.creation.box(size, trimesh.transformations.rotation_matrix(angle, (1, 2, 3)))
    labels, count = ndimage.label(distance_grid(*fitted(mesh), 16) < 0, np.ones((3, 3, 3)))
    assert count == 1 and np.ptp(np.argwhere(labels), axis=0).max() >= 13


def test_every_view_shows_its_turned_grid(parts):
    def view(mesh, quarters, azimuth):
        class Fixed:
            uniform = staticmethod(lambda low, high: azimuth if high > 45 else 20)

        return render(*mesh, quarters, 32, Fixed)

    mesh = fitted(trimesh.util.concatenate(parts))
    grid = distance_grid(*mesh, 32)
    store = GridStore(
        ["a"], grid_spec(32, 32, 32), 4, lambda _: grid, lambda _, v: view(mesh, v, 30)
    )
    shapes = [torch.tensor(store.tokens(0, v)[0]).view(32, 32, 32) for v in range(8)]
    outlines = [view(fitted(to_mesh(s)), 0, 30 if v < 4 else 60)[1] for v, s in enumerate(shapes)]
    for v in range(8):
        assert abs(np.array(outlines, float) - store.image(0, v)[1]).sum((1, 2)).argmin() == v


EDITS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "indented": lambda text: text.replace("\n", "\n  "),
}


@pytest.mark.parametrize("kind", ["obj", "off", "ply", "stl", "glb"])
def test_formats_units_and_editors_agree(kind, parts, tmp_path):
    mesh, path = trimesh.util.concatenate(parts), tmp_path / f"стул.{kind.upper()}"
    expected = fitted(mesh)[0][mesh.faces]
    mesh.apply_scale(25.4).apply_translation((300, -70, 12))
    files = [mesh.export(file_type=kind)]
    if kind != "glb":
        options = {"encoding": "ascii"} if kind == "ply" else {}
        text = mesh.export(file_type="stl_ascii" if kind == "stl" else kind, **options)
        files += [edit(text if isinstance(text, str) else text.decode()) for edit in EDITS.values()]
    for data in files:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        vertices, faces = read_mesh(path)
        np.testing.assert_allclose(vertices[faces], expected, atol=1e-5)


def test_scenes_relative_indices_and_z_up(parts, tmp_path):
    whole = trimesh.util.concatenate(parts)
    expected = distance_grid(*fitted(whole), 16) < 0

    scene, lift = trimesh.Scene(), trimesh.transformations.rotation_matrix(1, (1, 1, 0), (3, 0, 0))
    scene.graph.update("group", matrix=lift)
    for part in parts:
        place = np.linalg.inv(lift) @ np.diag([*part.extents, 1])
        place[:, 3] = np.linalg.inv(lift) @ [*part.bounds.mean(0), 1]
        scene.add_geometry(trimesh.creation.box(), parent_node_name="group", transform=place)
    scene.export(tmp_path / "scene.glb")
    assert np.array_equal(solid(tmp_path / "scene.glb"), expected)

    lines = ["mtllib gone.mtl", "v 900 900 900 # unused, déjà vu"]
    for part in parts:
        lines += ["usemtl oak", *(f"v {z} {x} {y}" for x, y, z in part.vertices)]
        lines += [f"f {a}/1 {b}//1 \\\n {c}" for a, b, c in part.faces - 8]
    (tmp_path / "max.obj").write_text("\n".join(lines), encoding="latin-1")
    assert np.array_equal(solid(tmp_path / "max.obj", up="z"), expected)


@pytest.mark.parametrize(
    ("outline", "area"),
    [
        ([(0, 0), (2, 0), (2, 1), (0, 1)], 2),
        ([(0, 0), (2, 1), (4, 0), (2, 3)], 4),
        ([(0, 0), (3, 0), (3, 2), (2, 2), (2, 1), (1, 1), (1, 2), (0, 2)], 5),
    ],
)
def test_polygons_keep_their_area(outline, area):
    text = "".join(f"v {x} 7 {z}\n" for x, z in outline)
    for start in range(len(outline)):
        for step in (1, -1):
            order = np.roll(np.arange(len(outline)) + 1, start)[::step]
            vertices, faces = read_obj(f"{text}f {' '.join(map(str, order))}".encode())
            assert trimesh.triangles.area(vertices[faces]).sum() == pytest.approx(area)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.glb", "", "is empty"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0", "no faces"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3", "no area"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 nan 0\nf 1 2 3", "not finite"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 0 1 2", "vertex that is not there"),
        ("a.off", "OFF3 2 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2", "after 1 of its 2 faces"),
    ],
)
def test_bad_meshes_name_their_cause(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_mesh(tmp_path / name)


def test_size_limits(tmp_path):
    with (tmp_path / "huge.stl").open("wb") as file:
        file.truncate(2**30 + 1)
    scene = trimesh.Scene({"ball": trimesh.creation.icosphere(5)})
    for i in range(1000):
        scene.graph.update(f"copy {i}", geometry="ball")
    scene.export(tmp_path / "forest.glb")
    for name in ("huge.stl", "forest.glb"):
        with pytest.raises(InputError, match="than the limit"):
            read_mesh(tmp_path / name)
