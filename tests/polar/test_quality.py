"""The default schedule: its floor, its bound, and where its numbers come from."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from muon_dist.polar import orthogonalize
from muon_dist.polar.schedule import DEFAULT
from scripts import fit_schedule
from tests.polar.reference import (
    ARITHMETICS,
    DEVICES,
    JORDAN,
    apply_polynomials,
    error,
    quality,
    randn,
    spectral_norm,
    with_spectrum,
)

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def assert_meets_the_floor(x, device):
    outputs = [orthogonalize(x.float().to(device), dtype=dtype) for dtype in ARITHMETICS]
    floor, *scores = quality(x, apply_polynomials(x, [JORDAN] * 5), *outputs)
    for efficiency, distance in scores:
        assert efficiency >= floor[0] - 0.01
        assert distance <= floor[1] + 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(128, 128), (192, 128), (96, 512), (256, 256)])
def test_the_floor_holds_on_spectra_held_out_from_the_fit(shape, device):
    for values in fit_schedule.spectra(12, seed=sum(shape), n=min(shape)):
        assert_meets_the_floor(with_spectrum(values, *shape), device)
    assert_meets_the_floor(randn(*shape), device)


@pytest.mark.parametrize("device", DEVICES)
def test_the_floor_holds_on_the_momentum_of_a_training_run(device):
    """An MLP learns to denoise points of a curved surface."""
    widths = [48, 96, 256, 96, 96, 48]
    weights = [
        (randn(o, i, seed=i + o) / i**0.5).requires_grad_() for i, o in itertools.pairwise(widths)
    ]
    optimizer = torch.optim.Adam(weights, lr=2e-3, betas=(0.95, 0.99))
    for step in range(1, 121):
        clean = (randn(128, 4, seed=step) @ randn(4, 48)).sin()
        x = clean + 0.3 * randn(128, 48, seed=1000 + step)
        for weight in weights[:-1]:
            x = torch.nn.functional.gelu(x @ weight.T)
        optimizer.zero_grad()
        (x @ weights[-1].T - clean).square().mean().backward()
        optimizer.step()
        if step in (10, 120):
            for weight in weights:
                assert_meets_the_floor(optimizer.state[weight]["exp_avg"], device)


@st.composite
def structured(draw):
    """Low rank, repeated values, flat heads and outlier rows, tiled so that rounding errors add."""
    rows, cols = draw(st.tuples(st.integers(1, 40), st.integers(1, 40)))
    levels = draw(st.lists(st.floats(-5, 0).map(lambda e: 10**e) | st.just(0), min_size=1))
    values = [1.0] * draw(st.integers(1, 40)) + levels * draw(st.integers(1, 10))
    x = with_spectrum(values[: min(rows, cols)], rows, cols, draw(st.integers(0, 99)))
    x[: draw(st.integers(0, 3))] *= 10 ** draw(st.floats(0, 4))
    x = x.repeat(draw(st.integers(1, 6)), draw(st.integers(1, 6)))
    return (x * 10 ** draw(st.floats(-42, 33))).float()


arbitrary = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2, max_side=24),
    elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
).map(torch.from_numpy)


@pytest.mark.parametrize("device", DEVICES)
@QUICK
@given(x=structured() | arbitrary)
def test_any_finite_input_gives_a_bounded_output(device, x):
    for dtype in ARITHMETICS:
        out = orthogonalize(x.to(device), dtype=dtype)
        assert out.isfinite().all()
        assert spectral_norm(out) <= 1.25


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ARITHMETICS)
def test_the_bound_holds_where_rounding_does_not_average_out(device, dtype):
    second = torch.logspace(-4, 0, 20_000)[:, None, None]
    pairs = randn(20_000, 2, 1) * randn(20_000, 1, 3, seed=1) + second * randn(20_000, 2, 3, seed=2)
    spike = torch.zeros(200, 3000)
    spike[0, 0] = 1
    for x in (
        pairs,
        pairs[::100].repeat(1, 9, 5),
        torch.ones(200, 3000),
        torch.ones(2, 300_000),
        spike,
    ):
        assert 0.7 < spectral_norm(orthogonalize(x.to(device), dtype=dtype)) <= 1.2


@pytest.mark.slow
def test_the_script_derives_the_committed_schedule():
    first, second = fit_schedule.fit()
    for parameters, stage in zip((first, second), DEFAULT, strict=True):
        products, shift = fit_schedule.as_products(parameters)
        assert shift == pytest.approx(stage.shift, rel=1e-3)
        for (alpha, weights), product in zip(products, stage.products, strict=True):
            committed = (product.alpha, *product.weights)
            assert (alpha, *weights) == pytest.approx(committed, abs=5e-3)

    values = np.geomspace(1e-4, 1, 100)
    fitted = fit_schedule.stage(
        second, fit_schedule.stage(first, values / np.linalg.norm(values, 4))
    )
    got = orthogonalize(with_spectrum(values, 100, 120), dtype=torch.float64)
    assert error(got, with_spectrum(fitted, 100, 120)) < 1e-3
