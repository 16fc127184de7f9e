"""Chooses between the symmetric kernel and its twin, for each variant that Triton compiles."""

from dataclasses import replace

import torch
from torch import Tensor

from muon_dist.kernels import symmetric_twin
from muon_dist.kernels.fallback import require_agreement, trusted
from muon_dist.kernels.symmetric_twin import Call, Epilogue

KERNEL_DEVICE = "cuda"


def symmetric_product(left: Tensor, right: Tensor, out: Tensor, epilogue: Epilogue) -> Call:
    """Bind `out = epilogue(left @ right)` as the twin does, through Triton where that works."""
    indexable = 0 < left.shape[1] * left.shape[2] < 2**31
    if left.device.type == KERNEL_DEVICE and left.dtype != torch.float64 and indexable:
        terms = 0 if epilogue.terms is None else len(epilogue.terms)
        name = (
            f"symmetric product ({left.device}, {left.dtype} to {out.dtype}, "
            f"{tuple(left.shape[1:])}, strides {left.stride()[1:]}, {terms} terms)"
        )
        if trusted(name, lambda: _probe(left[:2], right[:2], out[:2], epilogue)):
            return _kernel(left, right, out, epilogue)
    return symmetric_twin.symmetric_product(left, right, out, epilogue)


def _kernel(left: Tensor, right: Tensor, out: Tensor, epilogue: Epilogue) -> Call:
    from muon_dist.kernels import symmetric_triton

    return symmetric_triton.symmetric_product(left, right, out, epilogue)


def _probe(left: Tensor, right: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    """Compare kernel and twin on random tensors that are laid out like the real ones."""
    generator = torch.Generator(left.device).manual_seed(0)
    left = torch.empty_like(left).normal_(std=left.shape[2] ** -0.5, generator=generator)
    right = torch.empty_like(right).copy_(left.mT)
    if epilogue.terms is not None:
        noise = torch.empty_like(epilogue.terms[:, :2]).normal_(generator=generator)
        epilogue = replace(epilogue, terms=(noise + noise.mT).contiguous())
    got, wanted = torch.full_like(out, torch.nan), torch.empty_like(out)
    _kernel(left, right, got, epilogue)()
    symmetric_twin.symmetric_product(left, right, wanted, epilogue)()
    require_agreement(
        got, wanted, max(4e-3, 2 * torch.finfo(out.dtype).eps)
    )  # the twin may be TF32
