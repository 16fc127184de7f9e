from functools import cache
from itertools import islice

import numpy as np
import pytest
import trimesh
from scipy import sparse
from scipy.sparse.linalg import spsolve

from examples.preconditioners import solvers, study
from examples.preconditioners.field import cross_field
from examples.preconditioners.problem import _relax_and_fix, settings
from examples.preconditioners.surface import glue, pebble, read_mesh


def rough(mesh):
    mesh.vertices += np.random.default_rng(0).normal(0, 0.1, mesh.vertices.shape)
    return mesh


def bowl():
    mesh = pebble(2)
    mesh.update_faces(mesh.triangles_center[:, 2] < 0.4)
    return mesh


def ring():
    return rough(trimesh.creation.torus(2, 1, 12, 8))


MESHES = {
    "pebble": lambda: pebble(2),
    "ring": ring,
    "bowl": bowl,
    "parts": lambda: pebble(1) + ring().apply_translation((9, 0, 0)),
    "tetrahedron": lambda: trimesh.convex.convex_hull(np.eye(4, 3)),
    "triangle": lambda: trimesh.Trimesh(np.eye(3), [[0, 1, 2]]),
}
SETTINGS = ("relaxed", "fixed")
CUBE = [f"v {x} {y} {z}" for x in (0, 1) for y in (0, 2) for z in (0, 3)] + [
    f"f {' '.join(quad)}" for quad in ("1243", "5786", "1562", "3487", "1375", "2684")
]


@cache
def build(name):
    surface = glue(MESHES[name]())
    field = cross_field(surface)
    return surface, field, settings(surface, field)


def exact(problem):
    return spsolve(problem.hessian.tocsc(), problem.rhs)


def corners(problem, x):
    return problem.basis @ x + problem.offset


@pytest.mark.parametrize(("name", "euler"), [("pebble", 2), ("ring", 0), ("parts", 2)])
def test_indices_add_up_to_the_euler_characteristic(name, euler):
    _, field, _ = build(name)
    assert field.index.any() and field.index.sum() == 4 * euler


@pytest.mark.parametrize("name", MESHES)
def test_seams_cut_each_part_to_a_disc_through_every_singularity(name):
    surface, field, _ = build(name)
    vertices, faces = surface.fans(~field.seam).max() + 1, len(surface.corners)
    assert vertices - (3 * faces - (~field.seam).sum()) + faces == surface.parts().max() + 1
    assert not field.turns[~field.seam].any()
    on_seam = surface.fans()[surface.ends[..., field.seam]]
    assert np.isin(np.flatnonzero(field.index), on_seam).all()


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", MESHES)
def test_seams_are_rotations_and_translations(name, setting):
    surface, field, problems = build(name)
    problem = problems[setting]
    assert (np.linalg.eigvalsh(problem.hessian.toarray()) > 1e-6).all()
    uv = corners(problem, np.random.default_rng(0).normal(size=len(problem.rhs)))
    here, there = uv[surface.ends]
    shift = there - (-1j) ** field.turns * here
    np.testing.assert_allclose(shift[0], shift[1], atol=1e-9)
    np.testing.assert_allclose(shift[:, ~field.seam], 0, atol=1e-9)
    if setting == "fixed":
        whole = np.r_[shift[0], uv[field.index[surface.fans()] != 0]]
        np.testing.assert_allclose(whole, whole.round(), atol=1e-9)


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_energy_is_the_misfit_of_the_gradients(setting):
    surface, field, problems = build("pebble")
    problem = problems[setting]
    spokes = surface.corners[:, 1:] * np.exp(-1j * field.angle)[:, None]  # in the field's frame
    frames = np.stack([spokes.real, spokes.imag], -1)

    def jacobians(x):
        uv = corners(problem, x).reshape(-1, 3)
        uv = uv[:, 1:] - uv[:, :1]
        return np.linalg.solve(frames, np.stack([uv.real, uv.imag], -1))

    def misfit(x):
        return np.linalg.det(frames) / 4 @ ((jacobians(x) - np.eye(2)) ** 2).sum((1, 2))

    x, b = np.random.default_rng(0).normal(size=len(problem.rhs)), problem.rhs
    assert study.energy(x, b - problem.hessian @ x, b) == pytest.approx(misfit(x) - misfit(0 * x))
    assert (np.linalg.det(jacobians(exact(problem))) > 0).all()  # no triangle is folded over
    assert misfit(exact(problem)) < 0.1 * np.linalg.det(frames).sum() / 2
    assert not problem.hessian.diagonal(len(b) // 2).any()  # no u is coupled to its own v


def test_relax_and_fix_matches_solving_again_after_each_rounding():
    problem, integers = build("pebble")[2]["relaxed"], list(range(0, 300, 25))
    hessian, x, fixed = problem.hessian.toarray(), exact(problem), []
    for _ in integers:
        fixed.append(min(set(integers) - set(fixed), key=lambda i: abs(x[i] - round(x[i]))))
        x[fixed], free = x[fixed].round(), np.delete(np.arange(len(x)), fixed)
        x[free] += np.linalg.solve(hessian[np.ix_(free, free)], (problem.rhs - hessian @ x)[free])
    np.testing.assert_array_equal(_relax_and_fix(problem, np.array(integers)), x[integers])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ["CG", "Block-Jacobi PCG", "IC(0)-PCG"])
def test_cg_agrees_with_a_direct_solve(name, setting):
    problem = build("pebble")[2][setting]
    iterates = islice(solvers.SOLVERS[name](problem.hessian, problem.rhs), 300)
    x = next(x for x, r in iterates if np.linalg.norm(r) < 1e-11)
    np.testing.assert_allclose(x, exact(problem), atol=1e-8)


def test_width_one_without_momentum_follows_gradient_descent():
    problem = build("pebble")[2]["relaxed"]
    h, b = problem.hessian, problem.rhs
    both = zip(
        solvers.muon(h, b, 1, beta=0), solvers.SOLVERS["Gradient descent"](h, b), strict=True
    )
    np.testing.assert_allclose(*zip(*islice(both, 50), strict=True), atol=1e-9)


@pytest.mark.parametrize("width", [8, 128, None])
def test_muon_steps_along_jordans_polynomial_of_the_padded_matrix(width):
    problem = build("pebble")[2]["fixed"]
    b = problem.rhs
    padded = np.pad(b, (0, -len(b) % (width or 2)))
    matrix = padded.reshape(-1, width) if width else np.column_stack(np.split(b, 2))
    u, s, vt = np.linalg.svd(matrix / np.linalg.norm(b), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    d = (u * s @ vt).ravel("C" if width else "F")[: len(b)]
    x, _ = next(solvers.muon(problem.hessian, b, width))
    np.testing.assert_allclose(x, (b @ d) / (d @ problem.hessian @ d) * d, atol=1e-9)


@pytest.mark.parametrize("name", solvers.SOLVERS)
def test_every_solver_descends_and_keeps_the_true_residual(name):
    problem = build("pebble")[2]["fixed"]
    h, b = problem.hessian, problem.rhs
    steps = list(islice(solvers.SOLVERS[name](h, b), 30))
    assert (np.diff([0, *(x @ h @ x / 2 - b @ x for x, _ in steps)]) < 1e-9).all()
    np.testing.assert_allclose(steps[-1][1], b - h @ steps[-1][0], atol=1e-9)


def test_an_uphill_direction_gives_way_to_the_residual_and_resets_the_momentum():
    def uphill(r, momentum):
        assert not momentum.any()
        momentum -= r
        return momentum

    h, b = sparse.diags([1.0, 5, 9], format="csr"), np.ones(3)
    plain = solvers.SOLVERS["Gradient descent"](h, b)
    np.testing.assert_array_equal(
        *(list(islice(s, 3)) for s in (solvers.descend(h, b, uphill), plain))
    )


def test_block_jacobi_pairs_the_largest_entries_first():
    h = 9 * np.eye(3) + [[0, 1, 0], [1, 0, -2], [0, -2, 0]]
    blocks, r = h * (h != 1), np.array([1.0, 2, 3])
    precondition = solvers.block_jacobi(sparse.csr_matrix(h))
    np.testing.assert_allclose(precondition(r), np.linalg.solve(blocks, r))


def test_incomplete_cholesky_matches_the_hessian_on_its_pattern():
    h = build("pebble")[2]["fixed"].hessian
    lower = solvers.incomplete_cholesky(h)
    assert lower.nnz == sparse.tril(h).nnz
    np.testing.assert_allclose(
        (lower @ lower.T).multiply(h != 0).toarray(), h.toarray(), atol=1e-12
    )


def test_incomplete_cholesky_survives_kershaws_matrix():
    h = np.array([[3.0, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]])
    lower = solvers.incomplete_cholesky(sparse.csr_matrix(h))
    assert (lower.diagonal() > 0).all() and ((lower @ lower.T).diagonal() > 3).all()


def test_a_race_stops_at_the_first_iterate_within_the_tolerance_or_at_the_limit():
    problem = build("pebble")[2]["relaxed"]
    reference = study.reference_energy(problem)
    assert reference == pytest.approx(-exact(problem) @ problem.rhs / 2, rel=1e-10)
    done, cut = (study.race(solvers.SOLVERS["CG"], problem, reference, n) for n in (999, 5))
    assert done.gaps[-1] <= 1e-5 < done.gaps[-2] and str(cut).startswith(">5 ")


@pytest.mark.parametrize("suffix", ["obj", "off", "ply", "stl", "glb"])
def test_a_file_gives_the_same_surface_in_any_unit_and_winding(tmp_path, suffix):
    mesh = pebble(1).apply_scale(1e4)
    mesh.faces = np.r_[mesh.faces[:-5], mesh.faces[-5:, ::-1], mesh.faces[:2], [[0, 0, 1]]]
    mesh.unmerge_vertices()
    mesh.export(tmp_path / f"mesh.{suffix}")
    read, clean = glue(read_mesh(tmp_path / f"mesh.{suffix}")), glue(pebble(1))
    assert read.glued.shape == clean.glued.shape
    np.testing.assert_allclose(*(np.sort(abs(s.sides)) for s in (read, clean)), rtol=1e-5)


def test_the_command_on_quads_as_typed_on_windows(tmp_path, capsys):
    (tmp_path / "box.OBJ").write_text("\r\n\t".join(CUBE), encoding="utf-8-sig")
    study.main([str(tmp_path / "box.OBJ"), "--iterations=20", f"--plot={tmp_path}/new/plot.svg"])
    out = capsys.readouterr().out
    assert "12 triangles, fixed" in out and "8 singularities" in out
    assert all(f"| {name} " in out for name in solvers.SOLVERS)
    assert "IC(0)-PCG" in (tmp_path / "new/plot.svg").read_text()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("missing.obj", None, "No such file"),
        ("mesh.fbx", "", "must end in"),
        ("points.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0", "no faces"),
        ("line.obj", "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3", "no area"),
        ("nan.obj", "v nan 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3", "not finite"),
        ("index.off", "OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7", "vertex that is not|outside the"),
        ("text.glb", "not a mesh", "not a readable"),
    ],
)
def test_a_bad_file_gets_one_line_with_the_cause(tmp_path, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=cause) as stop:
        study.main([str(tmp_path / name), f"--plot={tmp_path}/plot.png"])
    assert name in str(stop.value) and "\n" not in str(stop.value)
