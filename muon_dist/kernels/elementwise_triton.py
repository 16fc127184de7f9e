"""Muon's two elementwise passes as multi-tensor Triton kernels; `elementwise` is their twin.

Each touches a byte once: 14 bytes an element to pack and 10 to unpack, for float32 weights and a
bfloat16 wire. A program finds its lane in a table, and takes one block of one of its rows.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from muon_dist.guard import Verdict, upload
from muon_dist.kernels.elementwise import Lane
from muon_dist.operands import Operands

BLOCK, WARPS = 2048, 8
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# The columns of the table of lanes. A region takes two: its offset and its stride.
FIRST_BLOCK, COLS, WEIGHT, MOMENTUM, COMPENSATION = map(tl.constexpr, range(5))
LOCAL, DIRECTION, UPDATE, WIDTH = map(tl.constexpr, range(5, 12, 2))


@triton.jit
def _block(lanes, lane_of, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    index = tl.load(lane_of + tl.program_id(0))
    lane = lanes + index * WIDTH
    cols = tl.load(lane + COLS)
    if ALIGNED:
        cols = tl.multiple_of(cols, 8)
    block, per_row = tl.program_id(0) - tl.load(lane + FIRST_BLOCK), tl.cdiv(cols, BLOCK)
    col = block % per_row * BLOCK + tl.arange(0, BLOCK)
    return index, lane, block // per_row, col, col < cols


@triton.jit
def _offset(region, row, ALIGNED: tl.constexpr):
    offset = tl.load(region) + row * tl.load(region + 1)
    if ALIGNED:
        offset = tl.multiple_of(offset, 8)
    return offset


@triton.jit
def _pointer(address, TYPE: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(address).to(tl.pointer_type(TYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def pack_kernel(
    lanes,
    lane_of,
    grads,
    buffer,
    skip,
    factor,
    keep,
    take,
    of_grad,
    of_momentum,
    TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    index, lane, row, col, mask = _block(lanes, lane_of, BLOCK, ALIGNED)
    if (tl.load(skip) == 0) & (tl.load(grads + index) != 0):
        at = _offset(lane + LOCAL, row, ALIGNED) + col
        g = tl.load(_pointer(grads + index, TYPE, ALIGNED) + at, mask).to(tl.float32)
        if factor is not None:
            g *= tl.load(factor)
        momentum = _pointer(lane + MOMENTUM, tl.float32, ALIGNED) + at
        m = keep * tl.load(momentum, mask) + take * g
        tl.store(momentum, m, mask)
        if tl.load(lane + DIRECTION) >= 0:
            direction = buffer + _offset(lane + DIRECTION, row, ALIGNED) + col
            tl.store(direction, (of_grad * g + of_momentum * m).to(buffer.dtype.element_ty), mask)


@triton.jit
def unpack_kernel(
    lanes,
    lane_of,
    grads,
    buffer,
    skip,
    lr_tensor,
    lr,
    scale,
    decay,
    TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    index, lane, row, col, mask = _block(lanes, lane_of, BLOCK, ALIGNED)
    if (tl.load(skip) == 0) & (tl.load(grads + index) != 0):
        at = _offset(lane + LOCAL, row, ALIGNED) + col
        update = tl.load(buffer + _offset(lane + UPDATE, row, ALIGNED) + col, mask).to(tl.float32)
        weight = _pointer(lane + WEIGHT, TYPE, ALIGNED) + at
        compensation = _pointer(lane + COMPENSATION, tl.float32, ALIGNED) + at
        w = tl.load(weight, mask).to(tl.float32)
        if tl.float32 != TYPE:
            w += tl.load(compensation, mask)
        change = lr * (decay * w + scale * update)
        if lr_tensor is not None:
            change *= tl.load(lr_tensor)
        w -= change
        rounded = w.to(TYPE)
        tl.store(weight, rounded, mask)
        if tl.float32 != TYPE:
            tl.store(compensation, w - rounded.to(tl.float32), mask)


class Passes:
    """Both passes over lanes of contiguous tensors of one dtype, on the buffer's device."""

    def __init__(self, lanes: Sequence[Lane], operands: Operands, buffer: Tensor) -> None:
        self._buffer, self._tensors = buffer, [lane.tensor for lane in lanes]
        self._weights = [operands.weights[index] for index in self._tensors]
        rows, blocks = [], [0]
        self._aligned = True
        for lane in lanes:
            regions = [region for region in lane[1:] if region is not None]
            height, cols = lane.local.rows, lane.local.cols
            if all(region.dense for region in regions):
                height, cols = 1, height * cols
            stored = operands.weights, operands.exp_avg, operands.compensation
            addresses = [0 if (t := s[lane.tensor]) is None else t.data_ptr() for s in stored]
            places: list[int] = []
            for region in (lane.local, lane.direction, lane.update):
                places += (region.offset, region.stride * (height > 1)) if region else (-8, 0)
            self._aligned &= not any(a % 16 for a in addresses) and not any(
                n % 8 for n in (cols, *places)
            )
            rows.append([blocks[-1], cols, *addresses, *places])
            blocks.append(blocks[-1] + height * triton.cdiv(cols, BLOCK))
        self._lanes = torch.tensor(rows, device=buffer.device)
        counts = torch.tensor(blocks, device="cpu").diff()
        self._lane_of = torch.repeat_interleave(counts).to(buffer.device)
        self._addresses: list[int] = []

    def _launch(self, kernel: Any, verdict: Verdict, *args: Any, dtype: torch.dtype) -> None:
        aligned = self._aligned and self._gradients_aligned
        with torch.cuda.device_of(self._buffer):
            kernel[(len(self._lane_of),)](
                *(self._lanes, self._lane_of, self._gradients, self._buffer, verdict.skip, *args),
                TYPE=TYPES[dtype],
                BLOCK=BLOCK,
                ALIGNED=aligned,
                num_warps=WARPS,
            )

    def pack(
        self, grads: Sequence[Tensor | None], momentum: float, nesterov: bool, verdict: Verdict
    ) -> None:
        own = {i: grad for i in self._tensors if (grad := grads[i]) is not None}
        dtype = self._weights[0].dtype
        if any(grad.dtype != dtype for grad in own.values()):
            dtype = torch.float32
        own = {i: grad.to(dtype).contiguous() for i, grad in own.items()}  # as a rule, no copies
        addresses = [own[i].data_ptr() if i in own else 0 for i in self._tensors]
        if addresses != self._addresses:
            self._addresses = addresses
            self._gradients = upload(addresses, torch.int64, self._buffer.device)
            self._gradients_aligned = not any(address % 16 for address in addresses)
        mix = (1.0, momentum / (1 - momentum)) if nesterov else (0.0, 1.0)
        self._launch(
            pack_kernel, verdict, verdict.factor, momentum, 1 - momentum, *mix, dtype=dtype
        )

    def unpack(
        self, grads: Sequence[Tensor | None], lr: Any, scale: float, decay: float, verdict: Verdict
    ) -> None:
        rate = (lr, 1.0) if isinstance(lr, Tensor) else (None, lr)
        self._launch(unpack_kernel, verdict, *rate, scale, decay, dtype=self._weights[0].dtype)
        torch.autograd.graph.increment_version(self._weights)
