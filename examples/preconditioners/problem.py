"""Fit the gradients of (u, v) to a cross field: the quadratic that the solvers race on.

A point is the complex number u + iv, so that a seam's rotation is a power of i.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from examples.preconditioners.field import Field
from examples.preconditioners.surface import Surface

Terms = dict[int, complex]  # a linear form: variable to coefficient
ROTATIONS = (1, -1j, -1, 1j)  # of (u, v), where the field jumps by 0 to 3 quarter turns


@dataclass(frozen=True)
class Problem:
    """Minimize E = xᵀHx / 2 − bᵀx, where x holds every unknown u and then every v."""

    hessian: sparse.csr_matrix
    rhs: np.ndarray
    basis: sparse.csr_matrix  # (3F, n) complex: each corner's u + iv is basis @ x + offset
    offset: np.ndarray


def settings(surface: Surface, field: Field) -> dict[str, Problem]:
    """The continuous relaxation, and what remains of it once its integers are fixed."""
    basis, integer = _seamless_basis(surface, field)
    basis, integer = sparse.hstack([basis, 1j * basis], "csr"), np.tile(integer, 2)

    # Each face wants ∂(u + iv)/∂x = e^(−iθ) and ∂(u + iv)/∂y = i·e^(−iθ), weighted by its area.
    sides = surface.sides
    root_area = np.sqrt((sides[:, 0].conj() * sides[:, 1]).imag / 2)
    hats = (0.5j * np.roll(sides, -1, axis=1) / root_area[:, None]).ravel()  # (3F,) gradients
    place = np.divmod(np.arange(hats.size), 3)[0], np.arange(hats.size)
    gradient = sparse.vstack([sparse.csr_matrix((h, place)) for h in (hats.real, hats.imag)])
    target = root_area * np.exp(-1j * field.angle)
    fit = gradient @ basis
    hessian = (fit.conj().T @ fit).real.tocsr().copy()
    hessian.data[abs(hessian.data) < 1e-12] = 0  # cancelled terms must not widen IC(0)'s pattern
    hessian.eliminate_zeros()
    hessian.sort_indices()
    rhs = (fit.conj().T @ np.r_[target, 1j * target]).real
    relaxed = Problem(hessian, rhs, basis, np.zeros(hats.size))

    values, free = _relax_and_fix(relaxed, np.flatnonzero(integer)), ~integer
    rhs = rhs[free] - hessian[free][:, integer] @ values
    fixed = Problem(hessian[free][:, free], rhs, basis[:, free], basis[:, integer] @ values)
    return {"relaxed": relaxed, "fixed": fixed}


def _seamless_basis(surface: Surface, field: Field) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Each corner in terms of free unknowns, and which of those must be integers.

    The variables are a point for each wedge (a vertex, on one side of its seams) and a translation
    for each seam edge. Translations and singular points are integers.
    """
    vertex, wedge = surface.fans(), surface.fans(~field.seam)
    count = wedge.max() + 1
    singular = field.index[vertex] != 0  # (3F,)
    integer = np.ones(count + field.seam.sum(), bool)
    integer[wedge] = singular

    # Moving a whole part costs nothing, so pin one point of each: a singular one, if it has any.
    order = np.argsort(~singular, kind="stable")
    pins = order[np.unique(surface.parts()[order // 3], return_index=True)[1]]
    rows: list[list[tuple[int, complex]]] = [[(pin, 1)] for pin in wedge[pins]]
    here, there = surface.ends[..., field.seam]  # (2 ends, seam edges) each
    turns = field.turns[field.seam]
    for end, edge in sorted(np.ndindex(here.shape), key=lambda at: vertex[here[at]]):
        rotated = wedge[here[end, edge]], ROTATIONS[turns[edge]]
        rows.append([rotated, (count + edge, 1), (wedge[there[end, edge]], -1)])

    solved = _eliminate(rows, integer)
    free = [variable for variable in range(len(integer)) if variable not in solved]
    entries = [(c, w, v) for w in range(count) for v, c in solved.get(w, {w: 1}).items()]
    values, *place = zip(*entries, strict=True)
    basis = sparse.csr_matrix((values, tuple(place)), (count, len(integer)), complex)
    return basis[wedge][:, free], integer[free]


def _eliminate(rows: list[list[tuple[int, complex]]], integer: np.ndarray) -> dict[int, Terms]:
    """Solve each row = 0 for one variable, such that whole free integers make all of them whole."""
    solved: dict[int, Terms] = {}
    users: defaultdict[int, set[int]] = defaultdict(set)  # whose solution may name a variable

    def substitute(terms: list[tuple[int, complex]]) -> Terms:
        total: Terms = defaultdict(complex)
        for variable, outer in terms:
            for other, inner in solved.get(variable, {variable: 1}).items():
                total[other] += outer * inner
        return {variable: c for variable, c in total.items() if c}

    for row in filter(None, map(substitute, rows)):
        pivot = min(row, key=lambda variable: (integer[variable], abs(row[variable]), variable))
        solved[pivot] = {v: -c / row[pivot] for v, c in row.items() if v != pivot}
        assert not any(c.real % 1 or c.imag % 1 for c in solved[pivot].values())
        for changed in users.pop(pivot, set()) | {pivot}:
            solved[changed] = substitute(list(solved[changed].items()))
            for variable in solved[changed]:
                users[variable].add(changed)
    return solved


def _relax_and_fix(problem: Problem, integers: np.ndarray) -> np.ndarray:
    """Round the integer nearest to whole, minimize over all that is not yet fixed, and repeat.

    Each new minimum is an exact rank-one update through the integers' block of H⁻¹.
    """
    solve = splu(problem.hessian.tocsc()).solve
    x = solve(problem.rhs)[integers]
    inverse = np.array([solve(np.eye(1, len(problem.rhs), i)[0])[integers] for i in integers])
    waiting = list(range(len(x)))
    while waiting:
        i = waiting.pop(np.argmin(abs(x - np.rint(x))[waiting]))
        response = inverse[i] / inverse[i, i]
        x += response * (np.rint(x[i]) - x[i])
        inverse -= np.outer(response, inverse[i])
    return np.rint(x)
