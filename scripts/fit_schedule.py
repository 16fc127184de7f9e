"""Derive the default schedule of `muon_dist.polar`, and print it as source.

A stage maps a singular value x to x·q(x²), where q comes from four squarings. Each stage is first
fitted to 1 alone. Both are then fitted together, to beat five steps of Jordan's quintic on
efficiency and on distance by the widest margin over generated spectra. No measured spectrum takes
part, so all of them are held out. Run as `python scripts/fit_schedule.py`.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

Array = NDArray[np.inexact]

PEAK = 1.14  # the largest output in exact arithmetic; the rest of the way to 1.25 is for rounding
HEADROOM = (1.005, 1.03)  # how far above 1 rounding may push the input of each stage
DIP = 0.12  # the first stage keeps large values above this, and so clear of its own rounding
SOFTNESS = 0.06  # margins count less and less as they pass this
PARAMETERS = 12  # per stage


def stage(p: Array, x: Array) -> Array:
    """Apply one stage, in a centred form whose parameters are all of order one."""
    t0 = 2 * x * x - 1
    t1 = 2 * t0 * t0 + p[0] * t0 + p[1]
    t2 = 2 * t1 * t1 + p[2] * t0 + p[3]
    t3 = 2 * t2 * t2 + p[4] * t0 + p[5] * t1 + p[6]
    return x * (p[7] * t3 * t3 + p[8] * t0 + p[9] * t1 + p[10] * t2 + p[11])


def as_products(p: Array) -> tuple[list[tuple[float, list[float]]], float]:
    """Rewrite a stage in powers that vanish at zero, whose rounding spares small values.

    Returns (alpha, weights) for each product, and the multiple of the identity that ends q.
    """
    rows = [(2, p[0:1], p[1]), (2, p[2:3], p[3]), (2, p[4:6], p[6]), (p[7], p[8:11], p[11])]
    scales, offsets, products = [2.0], [-1.0], []  # t[i] = scales[i] * power[i] + offsets[i]
    for square, linear, constant in rows:
        weights = np.zeros(len(scales))
        weights[: len(linear)] = linear * scales[: len(linear)]
        weights[-1] += 2 * square * offsets[-1] * scales[-1]
        products.append((square * scales[-1] ** 2, weights.tolist()))
        offsets.append(square * offsets[-1] ** 2 + linear @ offsets[: len(linear)] + constant)
        scales.append(1.0)
    return products, offsets[-1]


def spectra(count: int, seed: int, n: int = 128) -> Array:
    """Generate (count, n) spiked power laws, from flat to steep and from square to long."""
    rng = np.random.default_rng(seed)
    power, log_body, log_width, taper = rng.uniform(
        (0, -2.7, -0.5, 0.4), (1.6, 0, 1, 1), (count, 4)
    ).T[..., None]
    i, body = np.arange(n), 10**log_body
    s = (body + (1 - body) * np.exp(-i / 10**log_width)) * (1 + i) ** -power * (1 - taper * i / n)
    return s * np.exp(rng.normal(size=s.shape) * 0.3 / (1 + i))


def jordan(s: Array) -> Array:
    x = s / np.linalg.norm(s, axis=-1, keepdims=True)
    for _ in range(5):
        x = 3.4445 * x - 4.7750 * x**3 + 2.0315 * x**5
    return x


@np.errstate(all="ignore")  # a trial step may overflow, and is then rejected
def solve(residuals: Callable[[Array], Array], start: Array, evaluations: int) -> Array:
    """Least squares, with exact derivatives from one complex step for each parameter."""

    def jacobian(p: Array) -> Array:
        return residuals((p[:, None] + 1e-20j * np.eye(len(p)))[..., None]).imag.T * 1e20

    tight = {"ftol": 1e-13, "xtol": 1e-13}
    return least_squares(residuals, start, jacobian, method="lm", max_nfev=evaluations, **tight).x


def nodes(low: float, high: float, count: int) -> Array:
    """Points that crowd towards `high`, as a polynomial's ripples do."""
    return np.sqrt(low**2 + (high**2 - low**2) * np.sin(np.linspace(0, np.pi / 2, count)) ** 2)


def fit_alone(low: float, high: float) -> Array:
    """Fit one stage to 1 on [low, high]: the best of many seeded starts."""
    x = np.concatenate([nodes(low, high, 128), np.geomspace(low, 0.2, 20)])
    starts = np.random.default_rng(0).normal(size=(40, PARAMETERS)) / 2
    fits = [solve(lambda p: stage(p, x) - 1, start, 150) for start in starts]
    return min(fits, key=lambda p: np.square(stage(p, x) - 1).sum())


def fit() -> tuple[Array, Array]:
    """Return the parameters of both stages."""
    s = spectra(600, seed=0)
    floor = jordan(s)
    floor_efficiency = (s * floor).sum(1) / s.sum(1) / floor.max(1)
    floor_distance = np.sqrt(np.square(floor - 1).mean(1))

    # Each spectrum becomes a histogram on one grid, so that a score is a matrix product.
    x = np.concatenate([np.geomspace(1e-5, 0.1, 200, endpoint=False), nodes(0.1, 1, 400)])
    bins = np.searchsorted((x[1:] + x[:-1]) / 2, s / np.linalg.norm(s, 4, axis=1, keepdims=True))
    share = np.stack([np.bincount(row, minlength=len(x)) for row in bins], 1) / s.shape[1]
    mass = share * x[:, None] / (x @ share)
    first_inputs, second_inputs = (nodes(0, high, 500) for high in HEADROOM)

    def excess(v: Array) -> Array:
        return 30 * np.where(v.real > 0, v, 0)

    def residuals(p: Array) -> Array:
        first, second = p[:PARAMETERS], p[PARAMETERS:]
        out = stage(second, stage(first, x))
        losses = (
            floor_efficiency - out @ mass / PEAK,
            np.sqrt(np.square(out - 1) @ share) - floor_distance,
        )
        middle = stage(first, first_inputs)
        limits = (middle - 1, DIP - middle[..., 5:], stage(second, second_inputs) - PEAK)
        scores = [np.exp(loss / SOFTNESS) / np.sqrt(len(s)) for loss in losses]
        return np.concatenate([*scores, *map(excess, limits)], axis=-1)

    first, second = fit_alone(0.01, HEADROOM[0]), fit_alone(0.05, HEADROOM[1])
    first[7:] /= stage(first, first_inputs).max()
    both = solve(residuals, np.concatenate([first, second]), 1500)
    return both[:PARAMETERS], both[PARAMETERS:]


if __name__ == "__main__":
    for products, shift in map(as_products, fit()):
        print("Stage(\n    (")
        for alpha, weights in products:
            print(f"        Product({alpha:.9g}, {tuple(float(f'{w:.9g}') for w in weights)}),")
        print(f"    ),\n    shift={shift:.9g},\n),")
