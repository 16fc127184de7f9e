"""Float64 references that work on singular values, and so share nothing with the products."""

import pytest
import torch

JORDAN = (3.4445, -4.7750, 2.0315)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ARITHMETICS = [torch.float32, torch.float16]


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def with_spectrum(values, rows, cols, seed=0):
    """A float64 matrix with these singular values and random singular vectors."""
    u, v = (
        torch.linalg.qr(randn(side, len(values), seed=seed + i, dtype=torch.float64)).Q
        for i, side in enumerate((rows, cols))
    )
    return u * torch.as_tensor(values, dtype=torch.float64) @ v.T


def apply_polynomials(x, polynomials):
    u, s, vh = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True)
    for polynomial in polynomials:
        s = sum(c * s ** (2 * i + 1) for i, c in enumerate(polynomial))
    return u * s[..., None, :] @ vh


def error(got, wanted):
    return ((got.cpu().double() - wanted.cpu()).norm() / wanted.double().norm().cpu()).item()


def spectral_norm(x):
    return torch.linalg.matrix_norm(x.cpu().double(), 2).max().item()


def quality(x, *outputs):
    """Each output's efficiency (higher is better) and distance from the polar factor of `x`."""
    u, s, vh = torch.linalg.svd(x.double(), full_matrices=False)
    return [
        ((x * out.cpu()).sum().item() / s.sum().item() / spectral_norm(out), error(out, u @ vh))
        for out in outputs
    ]
