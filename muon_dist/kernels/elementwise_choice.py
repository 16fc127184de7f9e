"""Chooses between the elementwise kernels and their twin."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from muon_dist.geometry import Region
from muon_dist.guard import Verdict
from muon_dist.kernels import elementwise
from muon_dist.kernels.elementwise import Lane
from muon_dist.kernels.fallback import require_agreement, trusted
from muon_dist.operands import Operands
from muon_dist.scratch import Scratch


def passes_for(lanes: Sequence[Lane], operands: Operands, buffer: Tensor) -> Any:
    device, dtype = operands.kind(lanes[0].tensor)
    if (
        buffer.is_cuda
        and device == buffer.device
        and torch.float64 not in (dtype, buffer.dtype)
        and all(operands.weights[lane.tensor].is_contiguous() for lane in lanes)
        and trusted(
            f"pack and unpack of {dtype} over {buffer.dtype} on {device}",
            partial(compare_with_twin, dtype, buffer.dtype, device),
        )
    ):
        from muon_dist.kernels import elementwise_triton

        return elementwise_triton.Passes(lanes, operands, buffer)
    return elementwise.Passes(lanes, operands, buffer)


def compare_with_twin(dtype: torch.dtype, wire: torch.dtype, device: torch.device) -> None:
    """Raise unless kernels and twin agree, on aligned and unaligned lanes."""
    from muon_dist.kernels import elementwise_triton

    for cols in (704, 701):
        kernel, twin = (
            _trial(module.Passes, cols, dtype, wire, device)
            for module in (elementwise_triton, elementwise)
        )
        tolerances = 1e-5, 1e-5, max(1e-5, 2 * torch.finfo(wire).eps)
        for found, expected, tolerance in zip(kernel, twin, tolerances, strict=True):
            require_agreement(found, expected, tolerance)


def _trial(
    passes: Any, cols: int, dtype: torch.dtype, wire: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, momenta and directions after a plain, a clipped and a skipped step.

    The three tensors are one that goes whole, one split by columns and one with no gradient.
    """
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(4, 3, 4, 2 * cols, generator=generator, device="cpu", dtype=torch.float32)
    drawn = drawn.to(device)
    weights, momenta, grads, updates = drawn[0].to(dtype), drawn[1], drawn[2].to(dtype), drawn[3]
    errors, size = torch.zeros_like(momenta), 8 * cols
    compensations = [None] * 3 if dtype == torch.float32 else list(errors)
    operands = Operands(list(weights), list(momenta), [], [], compensations, Scratch())
    whole, half = Region(0, 4, 2 * cols, 2 * cols), Region(size, 4, cols, cols)
    absent = whole._replace(offset=2 * size)
    lanes = [
        Lane(0, whole, whole, whole),
        Lane(1, Region(0, 4, cols, 2 * cols), half, half),
        Lane(1, Region(cols, 4, cols, 2 * cols), None, half._replace(offset=size + size // 2)),
        Lane(2, whole, None, absent),
    ]
    buffer = torch.zeros(3 * size, dtype=wire, device=device)
    both, present = passes(lanes, operands, buffer), [grads[0], grads[1], None]
    go, stop, factor = torch.tensor([[0.0] * 4, [1.0] * 4, [0.5] * 4], device=device)[:, 0].float()
    sent = []
    for verdict, lr in (
        (Verdict(go, None), 0.1),
        (Verdict(go, factor), factor),
        (Verdict(stop, None), 1.0),
    ):
        both.pack(present, 0.9, verdict.factor is None, verdict)
        sent.append(buffer.clone())
        buffer.copy_(updates.view(-1))
        both.unpack(present, lr, 0.7, 0.2, verdict)
    return weights.float() + errors, momenta, torch.cat(sent[:2])
