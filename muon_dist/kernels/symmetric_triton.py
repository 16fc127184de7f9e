"""The batched symmetric product as a Triton kernel. Importing this module imports Triton."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from muon_dist.kernels.symmetric_tiles import Tiles, tiles_for
from muon_dist.kernels.symmetric_twin import Call, Epilogue


@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    left, right, out, terms, weights, alpha, shift, n, k,
    left_batch, left_row, left_k, right_batch, right_k, right_col, term_stride,
    TERMS: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the lower triangle of one matrix, and store it and its mirror image."""
    count = tl.cdiv(n, SIDE)
    tiles = count * (count + 1) // 2
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0) % tiles

    # Tile rows r and count - 1 - r hold count + 1 tiles together, which folds the triangle into
    # a rectangle and needs no square root.
    fold, place = tile // (count + 1), tile % (count + 1)
    long_row = place < count - fold
    tile_row = tl.where(long_row, count - 1 - fold, fold)
    tile_col = tl.where(long_row, place, place - (count - fold))

    # Offsets between matrices are 64-bit. Those within one are 32-bit, which saves registers.
    rows = tile_row * SIDE + tl.arange(0, SIDE)
    cols = tile_col * SIDE + tl.arange(0, SIDE)
    depth = tl.arange(0, DEPTH)
    left += matrix * left_batch
    right += matrix * right_batch
    left_offsets = rows[:, None] * left_row + depth[None, :] * left_k
    right_offsets = depth[:, None] * right_k + cols[None, :] * right_col

    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, k, DEPTH):
        remaining = depth < k - start
        a = tl.load(left + left_offsets, (rows < n)[:, None] & remaining[None, :], other=0.0)
        b = tl.load(right + right_offsets, remaining[:, None] & (cols < n)[None, :], other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += left_k * DEPTH
        right += right_k * DEPTH

    inside = (rows < n)[:, None] & (cols < n)[None, :]
    offsets = rows[:, None] * n + cols[None, :]
    total = total * alpha + tl.where(rows[:, None] == cols[None, :], shift, 0.0)
    terms += matrix * n * n
    for i in range(TERMS):
        total += tl.load(weights + i) * tl.load(terms + offsets, inside).to(tl.float32)
        terms += term_stride

    out += matrix * n * n
    result = total.to(out.dtype.element_ty)
    tl.store(out + offsets, result, inside)
    if tile_row != tile_col:
        mirrored = (cols < n)[:, None] & (rows < n)[None, :]
        tl.store(out + (cols[:, None] * n + rows[None, :]), tl.trans(result), mirrored)


def symmetric_product(
    left: Tensor, right: Tensor, out: Tensor, epilogue: Epilogue, tiles: Tiles | None = None
) -> Call:
    """Bind the kernel as its twin is bound. `tiles` overrides the table, for tuning it."""
    batch, n, k = left.shape
    tiles = tiles or tiles_for(n, left.dtype, left.device)
    count = triton.cdiv(n, tiles.side)
    terms, weights = epilogue.terms, epilogue.weights
    launch = partial(
        kernel[(batch * count * (count + 1) // 2,)],
        left,
        right,
        out,
        left if terms is None else terms,
        left if weights is None else weights,
        float(epilogue.alpha),
        float(epilogue.shift),
        n,
        k,
        *left.stride(),
        *right.stride(),
        0 if terms is None else terms.stride(0),
        TERMS=0 if terms is None else len(terms),
        SIDE=tiles.side,
        DEPTH=tiles.depth,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )

    def run() -> None:
        with torch.cuda.device_of(out):  # Triton launches on the current device
            launch()

    return run
