"""Batched matrix products in plain torch: the twin of the symmetric kernel, and the dense product.

Each function binds its tensors and returns a call, so that views are made once and not each step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from muon_dist.kernels.fallback import require_agreement, trusted

Call = Callable[[], object]

PANELS_FROM = 192  # below this side, one batched call beats panels on a CPU
CONVOLVE_FROM = 512  # below this side, oneDNN spends more on repacking than it gains
_CONVOLVE = torch.backends.cpu.get_cpu_capability() == "AVX512"


@dataclass(frozen=True)
class Epilogue:
    """Turns a product P into `alpha * P + sum(weights[i] * terms[i]) + shift * I`."""

    alpha: float = 1.0
    shift: float = 0.0
    terms: Tensor | None = None  # (t, B, n, n), each symmetric and contiguous
    weights: Tensor | None = None  # (t,), float32 or wider


def symmetric_product(left: Tensor, right: Tensor, out: Tensor, epilogue: Epilogue) -> Call:
    """Bind `out = epilogue(left @ right)`, for (B, n, k) and (B, k, n) with a symmetric product.

    Half-precision operands are summed in float32 and rounded once. `out` is contiguous, may be
    wider than the operands, and overlaps no input.
    """
    return _in_full_precision(_symmetric, left, right, out, epilogue)


def dense_product(left: Tensor, right: Tensor, out: Tensor, alpha: float = 1.0) -> Call:
    """Bind `out = alpha * left @ right`, with sums in float32 or wider."""
    widened = _in_full_precision(_dense, left, right, out, Epilogue(alpha))
    if not left.is_cuda:
        return widened
    (cublas,) = _dense(left, right, out, Epilogue(alpha))
    return lambda: widened() if _cublas_sums_in_half() else cublas()


def _cublas_sums_in_half() -> bool:
    return getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)  # from torch 2.7


def _cpu_rounds_float32() -> bool:
    """Whether the user lets float32 products run in bfloat16, where high degrees diverge."""
    mkldnn = torch.backends.mkldnn
    if not hasattr(mkldnn, "matmul"):  # before torch 2.9
        return torch.get_float32_matmul_precision() == "medium"
    return "bf16" in (mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision)  # type: ignore[attr-defined]


def _in_full_precision(
    bind: Callable[[Tensor, Tensor, Tensor, Epilogue], list[Call]],
    left: Tensor,
    right: Tensor,
    out: Tensor,
    epilogue: Epilogue,
) -> Call:
    """Run `bind`'s calls on the tensors themselves, or else on wider copies."""
    native = torch.promote_types(left.dtype, torch.float32)
    direct = bind(left, right, out, epilogue) if left.dtype == native else []
    at_risk = left.is_cpu and native == torch.float32

    def run() -> None:
        dtype = torch.float64 if at_risk and _cpu_rounds_float32() else native
        if dtype == left.dtype:
            for call in direct:
                call()
            return
        wide, extra = torch.empty_like(out, dtype=dtype), epilogue
        if extra.terms is not None and extra.weights is not None:
            extra = replace(extra, terms=extra.terms.to(dtype), weights=extra.weights.to(dtype))
        operands = (left, right) if _cublas_widens(left) else (left.to(dtype), right.to(dtype))
        for call in bind(*operands, wide, extra):
            call()
        out.copy_(wide)

    return run


def _cublas_widens(like: Tensor) -> bool:
    """Whether cuBLAS returns float32 sums of half operands, which keeps the tensor cores in use."""

    def probe() -> None:
        x = torch.arange(4096, device=like.device).view(1, 64, 64).sin().to(like.dtype)
        require_agreement(torch.bmm(x, x.mT, torch.float32), x.float() @ x.mT.float(), 1e-2)

    return (
        like.is_cuda
        and "dtype" in torch.ops.aten.bmm.overloads()  # from torch 2.8
        and not _cublas_sums_in_half()
        and trusted(f"bmm to float32 ({like.device}, {like.dtype})", probe)
    )


def _symmetric(left: Tensor, right: Tensor, out: Tensor, epilogue: Epilogue) -> list[Call]:
    calls: list[Call] = []
    if epilogue.terms is not None and epilogue.weights is not None:
        terms = epilogue.terms.flatten(1).T  # one pass and one call, however many terms
        calls.append(partial(torch.mv, terms, epilogue.weights, out=out.view(-1)))
    calls.append(_accumulate(_lower_panels, left, right, out, epilogue.alpha, keep=bool(calls)))
    if epilogue.shift:
        calls.append(partial(out.diagonal(0, 1, 2).add_, epilogue.shift))
    return calls


def _dense(left: Tensor, right: Tensor, out: Tensor, epilogue: Epilogue) -> list[Call]:
    return [_accumulate(_all_panels, left, right, out, epilogue.alpha, keep=False)]


def _accumulate(
    panels: Callable[[Tensor, Tensor, Tensor, float, bool], object],
    left: Tensor,
    right: Tensor,
    out: Tensor,
    alpha: float,
    keep: bool,
) -> Call:
    """Bind `out = alpha * left @ right`, plus what `out` holds if `keep`."""
    if left.dtype != out.dtype:
        return lambda: _store(out, torch.bmm(left, right, out.dtype), alpha, keep)
    side = min(*left.shape[1:], out.shape[2])
    if _convolves(left, side) or (left.is_cpu and panels is _lower_panels and side >= PANELS_FROM):
        matrices = list(zip(left, right, out, strict=True))
        return lambda: [panels(*each, alpha, keep) for each in matrices]
    return partial(torch.baddbmm, out, left, right, beta=int(keep), alpha=alpha, out=out)


def _lower_panels(left: Tensor, right: Tensor, out: Tensor, alpha: float, keep: bool) -> None:
    """Compute the column panels of one matrix from the diagonal down, and mirror them."""
    n, convolve = len(out), _convolves(left, min(left.shape))
    width = min(16 * -(-n // 64), 128 * max(1, n // 1536))
    if convolve:
        same = left.data_ptr() == right.data_ptr() and left.stride() == right.T.stride()
        left = left.contiguous()  # oneDNN reads its operands along k
        right = left.T if same else right
    else:
        left, right, out = right.T, left.T, out.T  # so that each panel is rows in memory
    for start in range(0, n, width):
        stop = start + width
        panel, operands = out[start:, start:stop], (left[start:], right[:, start:stop])
        if convolve:
            _store(panel, _convolved(*operands), alpha, keep)
        else:
            torch.addmm(panel, *operands, beta=int(keep), alpha=alpha, out=panel)
        out[start:stop, stop:] = out[stop:, start:stop].T


def _all_panels(left: Tensor, right: Tensor, out: Tensor, alpha: float, keep: bool) -> None:
    """Compute one dense product in column panels, so that each is repacked within the cache."""
    for columns, target in zip(right.split(256, 1), out.split(256, 1), strict=True):
        _store(target, _convolved(left, columns), alpha, keep)


def _store(out: Tensor, product: Tensor, alpha: float, keep: bool) -> None:
    if keep:
        out.add_(product, alpha=alpha)
    else:
        torch.mul(product, alpha, out=out)


def _convolves(like: Tensor, side: int) -> bool:
    return _CONVOLVE and like.is_cpu and like.dtype == torch.float32 and side >= CONVOLVE_FROM


def _convolved(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` on a CPU, by the fastest float32 route that torch has.

    `mm` goes to MKL, which leaves AVX-512 unused on AMD chips. A 1×1 convolution is the same
    product in the same precision through oneDNN, which uses it. The dilation changes no value; it
    makes torch choose oneDNN even on one thread.
    """
    image = left[None, None].permute(0, 3, 1, 2)  # (1, k, 1, rows), channels last
    return F.conv2d(image, right.T[:, :, None, None], dilation=2)[0, :, 0].T
