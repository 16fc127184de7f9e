"""Matrices in, orthogonalized matrices out. Nothing here knows about ranks."""

import torch
from torch import Tensor

from muon_dist.polar.method import Coefficients, Method
from muon_dist.polar.program import orthogonalize_, prepare

__all__ = ["Coefficients", "Method", "orthogonalize", "orthogonalize_", "prepare"]


def orthogonalize(
    x: Tensor,
    *,
    coefficients: Coefficients | None = None,
    steps: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Approximate U·Vᵀ for each matrix U·S·Vᵀ in `x`, with matrix products alone.

    Args:
        x: matrices of shape (..., r, c), which are left untouched.
        coefficients: those of x, x³, x⁵, ... in one odd polynomial, or a list of polynomials with
            one for each step. They are applied to the singular values over the Frobenius norm.
            The default is a tuned schedule, which may improve between releases.
        steps: how often to apply a single polynomial (default 5). Alone, it means Jordan's quintic.
        dtype: the arithmetic. The default is float16 on CUDA and float32 elsewhere.

    Returns:
        A new tensor with the shape and dtype of `x`, outside autograd.
    """
    if torch.compiler.is_compiling():  # there is nothing to fuse, and the workspace can't be traced
        eager = torch.compiler.disable(orthogonalize)
        return eager(x, coefficients=coefficients, steps=steps, dtype=dtype)
    if not isinstance(x, Tensor):
        raise ValueError(f"orthogonalize needs a tensor, not a {type(x).__name__}.")
    if x.ndim < 2 or not x.is_floating_point() or x.layout != torch.strided:
        raise ValueError(
            "orthogonalize needs dense floating-point matrices of shape (..., r, c), "
            f"not {x.dtype} of shape {tuple(x.shape)} and layout {x.layout}."
        )
    if hasattr(x, "full_tensor"):
        raise ValueError("orthogonalize needs whole matrices: pass the DTensor's full_tensor().")
    method = Method.of(coefficients, steps, dtype, x.device)
    out = torch.empty(x.shape, dtype=method.wire, device=x.device)
    if out.numel() and not x.is_meta:
        narrows = torch.finfo(x.dtype).max > torch.finfo(method.wire).max
        out.copy_(_near_one(x.detach()) if narrows else x.detach())
        orthogonalize_([out.view(-1, *x.shape[-2:])], method)
    return out.to(x.dtype)


def _near_one(x: Tensor) -> Tensor:
    """Divide each matrix by a power of two near its peak, so that a narrower dtype holds it."""
    peak = x.abs().amax((-2, -1), keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
    return x / (peak / (2 * torch.frexp(peak).mantissa))
