"""Derive the default schedule of `muon_dist.polar`, and print it as source.

A stage maps a singular value x to x·q(x²), where q comes from four squarings. The first stage is
made as steep at zero as its limits allow. The second is fitted to beat five steps of Jordan's
quintic, on efficiency and on distance, by the widest margin over generated spectra. No measured
spectrum takes part, so all of them are held out. Run as `python scripts/fit_schedule.py`.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, minimize

Array = NDArray[np.inexact]

PEAK = 1.14  # the largest output in exact arithmetic; the rest of the way to 1.25 is for rounding
HEADROOM = (1.005, 1.07)  # how far above 1 rounding may push the input of each stage
DIP = (0.12, 0.24)  # the least that the first stage leaves of a value near 0, and near 1
SOFTNESS = 0.03  # margins count less and less as they pass this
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


def derivative(f: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Exact derivatives, from one complex step for each parameter."""
    return lambda p: f((p[:, None] + 1e-20j * np.eye(len(p)))[..., None]).imag.T * 1e20


def nodes(low: float, high: float, count: int) -> Array:
    """Points that crowd towards `high`, as a polynomial's ripples do."""
    return np.sqrt(low**2 + (high**2 - low**2) * np.sin(np.linspace(0, np.pi / 2, count)) ** 2)


@np.errstate(all="ignore")  # a trial step may overflow, and is then rejected
def solve(
    loss: Callable[[Array], Array], slack: Callable[[Array], Array], low: float, high: float
) -> Array:
    """Minimize `loss` while `slack` stays positive, from the best fits to 1 on [low, high]."""
    x = np.concatenate([nodes(low, high, 128), np.geomspace(low, 0.2, 20)])

    def errors(p: Array) -> Array:
        return stage(p, x) - 1

    starts = np.random.default_rng(0).normal(size=(40, PARAMETERS)) / 2
    rough = [least_squares(errors, p, derivative(errors), method="lm", max_nfev=99) for p in starts]
    limits = {"type": "ineq", "fun": slack, "jac": derivative(slack)}
    options = {"maxiter": 300, "ftol": 1e-12}
    fits = [
        minimize(loss, r.x, jac=derivative(loss), constraints=limits, options=options).x
        for r in sorted(rough, key=lambda r: r.cost)[:8]
    ]
    return min((p for p in fits if slack(p).min() > -1e-6), key=lambda p: float(loss(p)))


def fit_first() -> Array:
    x = nodes(0, HEADROOM[0], 300)

    def slack(p: Array) -> Array:
        y = stage(p, x)
        return np.concatenate([1 - y, (y - np.interp(x.real, (0, 0.5), DIP))[..., 3:]], -1)

    return solve(lambda p: -stage(p, x[1:2])[..., 0], slack, 0.01, HEADROOM[0])


def fit_second(first: Array) -> Array:
    s = spectra(1000, seed=0)
    floor = jordan(s)
    floor_efficiency = (s * floor).sum(1) / s.sum(1) / floor.max(1)
    floor_distance = np.sqrt(np.square(floor - 1).mean(1))

    # Each spectrum becomes a histogram of the first stage's outputs, so a score is one product.
    y = nodes(0, HEADROOM[1], 400)
    middle = stage(first, s / np.linalg.norm(s, 4, axis=1, keepdims=True))
    bins = np.searchsorted((y[1:] + y[:-1]) / 2, middle)
    share = np.stack([np.bincount(b, minlength=len(y)) for b in bins], 1) / s.shape[1]
    mass = np.stack([np.bincount(b, w, len(y)) for b, w in zip(bins, s, strict=True)], 1) / s.sum(1)

    def loss(p: Array) -> Array:
        out = stage(p, y)
        shortfalls = (
            floor_efficiency - out @ mass / PEAK,
            np.sqrt(np.square(out - 1) @ share) - floor_distance,
        )
        return SOFTNESS * np.log(np.exp(np.concatenate(shortfalls, -1) / SOFTNESS).mean(-1))

    return solve(loss, lambda p: PEAK - stage(p, y), 0.05, HEADROOM[1])


def fit() -> tuple[Array, Array]:
    """Return the parameters of both stages."""
    first = fit_first()
    return first, fit_second(first)


if __name__ == "__main__":
    for products, shift in map(as_products, fit()):
        print("Stage(\n    (")
        for alpha, weights in products:
            print(f"        Product({alpha:.9g}, {tuple(float(f'{w:.9g}') for w in weights)}),")
        print(f"    ),\n    shift={shift:.9g},\n),")
