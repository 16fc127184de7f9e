"""The six solvers. Each starts from zero and yields x and the residual b − Hx after every step."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, pairwise

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu

from muon_dist import orthogonalize

Iterates = Iterator[tuple[np.ndarray, np.ndarray]]
Map = Callable[[np.ndarray], np.ndarray]
Solver = Callable[[sparse.csr_matrix, np.ndarray], Iterates]  # calling it is the set-up

JORDAN = (3.4445, -4.7750, 2.0315)
WIDTHS = (1, 2, 8, 32, 128)


def block_jacobi(hessian: sparse.csr_matrix) -> Map:
    """Invert 2×2 blocks, pairing variables greedily by the largest off-diagonal entries."""
    upper, diagonal = sparse.triu(hessian, 1), hessian.diagonal()
    partner, coupling = list(range(len(diagonal))), np.zeros(len(diagonal))
    order = np.argsort(-abs(upper.data), kind="stable")
    rows, columns, entries = (a[order].tolist() for a in (upper.row, upper.col, upper.data))
    for i, j, entry in zip(rows, columns, entries, strict=True):
        if partner[i] == i and partner[j] == j:
            partner[i], partner[j] = j, i
            coupling[i] = coupling[j] = entry
    other = np.array(partner, int)  # a variable left alone is its own partner, with no coupling
    determinant = diagonal * diagonal[other] - coupling**2
    own, across = diagonal[other] / determinant, coupling / determinant
    return lambda r: own * r - across * r[other]


def incomplete_cholesky(hessian: sparse.csr_matrix, shift: float = 0) -> sparse.csr_matrix:
    """IC(0): L on H's own pattern, with LLᵀ = H there. A breakdown enlarges the diagonal."""
    lower = sparse.tril(hessian, format="csr").sorted_indices()
    columns, entries = lower.indices.tolist(), lower.data.tolist()
    rows: list[dict[int, float]] = []
    for i, (start, end) in enumerate(pairwise(lower.indptr.tolist())):
        row: dict[int, float] = {}
        for j, entry in zip(columns[start : end - 1], entries[start : end - 1], strict=True):
            above = rows[j]
            row[j] = (entry - sum(row[k] * above[k] for k in row.keys() & above.keys())) / above[j]
        pivot = entries[end - 1] * (1 + shift) - sum(entry**2 for entry in row.values())
        if pivot <= 0:
            return incomplete_cholesky(hessian, max(2 * shift, 1e-3))
        rows.append(row | {i: pivot**0.5})
    lower.data[:] = [entry for row in rows for entry in row.values()]
    return lower


def ic0(hessian: sparse.csr_matrix) -> Map:
    # Unpivoted, SuperLU leaves a triangular matrix as it is, and lends its compiled solves.
    factor = splu(incomplete_cholesky(hessian).tocsc(), "NATURAL", diag_pivot_thresh=0)
    return lambda r: factor.solve(factor.solve(r), "T")


def conjugate_gradients(hessian: sparse.csr_matrix, b: np.ndarray, precondition: Map) -> Iterates:
    x, r, d, previous = np.zeros_like(b), b, np.zeros_like(b), 1.0
    while r.any():
        z = precondition(r)
        size = r @ z
        d, previous = z + size / previous * d, size
        hd = hessian @ d
        step = size / (d @ hd)
        x, r = x + step * d, r - step * hd
        yield x, r


def descend(
    hessian: sparse.csr_matrix, b: np.ndarray, rule: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Iterates:
    """Exact line search along `rule(residual, momentum)`, which updates the momentum in place."""
    x, r, momentum = np.zeros_like(b), b, np.zeros_like(b)
    while r.any():
        d = rule(r, momentum)
        if not r @ d > 0:
            d, momentum = r, np.zeros_like(b)
        hd = hessian @ d
        step = (r @ d) / (d @ hd)
        x, r = x + step * d, r - step * hd
        yield x, r


def adam(hessian: sparse.csr_matrix, b: np.ndarray) -> Iterates:
    """Betas (0.9, 0.999). The momentum needs no bias correction: the line search undoes a scale."""
    square, steps = np.zeros_like(b), count(1)

    def rule(r: np.ndarray, momentum: np.ndarray) -> np.ndarray:
        momentum += 0.1 * (r - momentum)
        square[:] += 0.001 * (r * r - square)
        return momentum / (np.sqrt(square / (1 - 0.999 ** next(steps))) + 1e-8)

    return descend(hessian, b, rule)


def muon(
    hessian: sparse.csr_matrix, b: np.ndarray, width: int | None, beta: float = 0.95
) -> Iterates:
    """The vector is a zero-padded matrix of `width` columns, or with None its (u, v) pairs."""

    def rule(r: np.ndarray, momentum: np.ndarray) -> np.ndarray:
        momentum += (1 - beta) * (r - momentum)
        update = r + beta * (momentum - r)  # Nesterov
        if width is None:  # two rows, u and v: orthogonalizing commutes with transposing
            matrix = update.reshape(2, -1)
        else:
            matrix = np.append(update, np.zeros(-len(b) % width)).reshape(-1, width)
        polar = orthogonalize(
            torch.from_numpy(matrix), coefficients=JORDAN, steps=5, dtype=torch.float64
        )
        return polar.numpy().ravel()[: len(b)]

    return descend(hessian, b, rule)


SOLVERS: dict[str, Solver] = {
    "Gradient descent": lambda h, b: descend(h, b, lambda r, _: r),
    "CG": lambda h, b: conjugate_gradients(h, b, lambda r: r),
    "Block-Jacobi PCG": lambda h, b: conjugate_gradients(h, b, block_jacobi(h)),
    "IC(0)-PCG": lambda h, b: conjugate_gradients(h, b, ic0(h)),
    "Adam": adam,
    **{f"Muon, width {width}": partial(muon, width=width) for width in WIDTHS},
    "Muon, (u, v) pairs": partial(muon, width=None),
}
