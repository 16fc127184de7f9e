"""Matrices in, orthogonalized matrices out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

JORDAN = (3.4445, -4.7750, 2.0315)
DEFAULT = (
    (4.096858, -11.300671, 7.982719),
    (7.315998, -66.931102, 212.28368, -261.204128, 108.969471),
    (3.942188, -10.134819, 7.00503),
    (5.14991, -23.311703, 55.138652, -57.815054, 21.819706),
)


@dataclass(frozen=True)
class Method:
    """Which polynomials to apply, and in which arithmetic."""

    polynomials: tuple[tuple[float, ...], ...]
    dtype: torch.dtype

    @classmethod
    def of(
        cls, coefficients: Any, steps: int | None, dtype: torch.dtype | None, device: torch.device
    ) -> "Method":
        dtype = dtype or (torch.float16 if device.type == "cuda" else torch.float32)
        if coefficients is None and steps is None:
            return cls(DEFAULT, dtype)
        coefficients = JORDAN if coefficients is None else coefficients
        if not isinstance(coefficients[0], Sequence):
            coefficients = [coefficients] * (steps or 5)
        return cls(tuple(tuple(map(float, p)) for p in coefficients), dtype)

    @property
    def wire(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == torch.float16 else self.dtype

    def flops(self, rows: int, cols: int) -> int:
        n, m = sorted((rows, cols))
        return 6 * n * n * m + 12 * n**3

    def scratch_bytes(self, rows: int, cols: int) -> int:
        return (2 * rows * cols + 4 * min(rows, cols) ** 2) * self.dtype.itemsize


def orthogonalize_(batches: Sequence[Tensor], method: Method) -> None:
    """Orthogonalize contiguous (B, r, c) tensors of dtype `method.wire` in place."""
    for batch in batches:
        if not batch.numel():
            continue
        with torch.no_grad(), torch.autocast(batch.device.type, enabled=False):
            wide = batch if batch.shape[1] <= batch.shape[2] else batch.mT
            x = wide.to(torch.promote_types(method.dtype, torch.float32))
            x = x / x.abs().amax((1, 2), keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
            x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-20)
            x = x.to(method.dtype)
            for p in method.polynomials:
                gram = x @ x.mT
                z = p[-1] * gram
                for c in reversed(p[1:-1]):
                    z = torch.baddbmm(gram, z, gram, beta=c)
                x = torch.baddbmm(x, z, x, beta=p[0])
            wide.copy_(x)


def prepare(batches: Sequence[Tensor], method: Method) -> Callable[[], None]:
    """Return a call that does `orthogonalize_` on these tensors, with its views made once."""
    return partial(orthogonalize_, batches, method)


def orthogonalize(
    x: Tensor,
    *,
    coefficients: Any = None,
    steps: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return the approximate polar factor of each matrix in `x`, of shape (..., r, c)."""
    method = Method.of(coefficients, steps, dtype, x.device)
    out = x.detach().to(method.wire, copy=True, memory_format=torch.contiguous_format)
    if out.numel():
        orthogonalize_([out.view(-1, *x.shape[-2:])], method)
    return out.to(x.dtype)
