"""A smooth cross field, its singularities, and the seams that cut the surface open."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from examples.preconditioners.surface import Surface

QUARTER = np.pi / 2


@dataclass(frozen=True)
class Field:
    angle: np.ndarray  # (F,) the arm of each face's cross that u follows, in the face's own plane
    turns: np.ndarray  # (E,) quarter turns by which that arm jumps across an edge; 0 off the seams
    seam: np.ndarray  # (E,) bool
    index: np.ndarray  # (V,) in quarter turns; nonzero at a singularity, 0 on a boundary


def cross_field(surface: Surface) -> Field:
    here, there = surface.glued
    sides = surface.sides.ravel()
    transport = np.angle(-sides[there] / sides[here])  # (E,) added to an angle as it crosses
    angle = _smoothest(surface, transport)
    jump = angle[there // 3] - angle[here // 3] - transport
    turns = np.rint(jump / QUARTER).astype(int)
    twist = jump - turns * QUARTER

    # Around a vertex, the field's twist and the surface's curvature add up to whole quarter turns.
    vertex = surface.fans()
    start, end = vertex[surface.ends[0]]
    total = 2 * np.pi - np.bincount(
        vertex, np.angle(-np.roll(surface.sides, 1, axis=1) / surface.sides).ravel()
    )
    np.add.at(total, end, twist)
    np.add.at(total, start, -twist)
    inner = np.bincount(vertex) == np.bincount(np.r_[start, end], minlength=len(total))
    index = np.rint(total / QUARTER).astype(int) * inner

    comb, seam = _comb(surface, turns)
    while True:  # close every seam that ends loose at a regular vertex
        loose = np.bincount(np.r_[start[seam], end[seam]], minlength=len(index)) == 1
        loose &= inner & (index == 0)
        if not loose.any():
            turns = (turns + comb[there // 3] - comb[here // 3]) % 4
            return Field(angle + comb * QUARTER, turns, seam, index)
        seam &= ~(loose[start] | loose[end])


def _smoothest(surface: Surface, transport: np.ndarray) -> np.ndarray:
    """Inverse iteration for the connection Laplacian's lowest mode, in which a cross is e^(4iθ)."""
    here, there = surface.glued // 3
    each = sparse.identity(len(surface.corners), dtype=complex, format="csr")
    difference = each[there] - each[here].multiply(np.exp(4j * transport)[:, None])
    solve = splu((difference.conj().T @ difference + 1e-8 * each).tocsc()).solve
    part = surface.parts()
    cross = np.exp(2j * np.pi * np.random.default_rng(0).random(len(part)))
    for _ in range(100):
        cross = solve(cross)
        cross /= np.sqrt(np.bincount(part, abs(cross) ** 2))[part]
    return np.angle(cross) / 4


def _comb(surface: Surface, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn each cross to match its parent in a spanning tree of the faces.

    Returns each face's quarter turns, and the edges off the tree, which cut each part to a disc.
    """
    neighbours: list[list[tuple[int, int, int]]] = [[] for _ in surface.corners]
    for edge, (here, there) in enumerate((surface.glued.T // 3).tolist()):
        neighbours[here].append((there, edge, -turns[edge]))
        neighbours[there].append((here, edge, turns[edge]))
    comb, seam = np.full(len(neighbours), -1), np.ones(len(turns), bool)
    queue = np.unique(surface.parts(), return_index=True)[1].tolist()
    comb[queue] = 0
    for face in queue:
        for other, edge, turn in neighbours[face]:
            if comb[other] < 0:
                comb[other], seam[edge] = (comb[face] + turn) % 4, False
                queue.append(other)
    return comb, seam
