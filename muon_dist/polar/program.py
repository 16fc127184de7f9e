"""Turns batches of matrices and a method into a fixed list of calls over one workspace.

Matrices with the same short side n form a chunk, whose n×n work is one batch whatever their long
sides are. A stage forms their Gram matrices, evaluates its polynomial on those, and multiplies
each matrix by the result, from its own memory into a spare copy or back.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from muon_dist.kernels.symmetric import symmetric_product
from muon_dist.kernels.symmetric_twin import Call, Epilogue, dense_product
from muon_dist.polar.method import Method
from muon_dist.polar.schedule import Stage

CPU_CHUNK = 2**17  # Gram elements; a CPU gains nothing from batches that leave its cache
ALIGNMENT = 16  # elements; lets kernels use wide loads


def orthogonalize_(batches: Sequence[Tensor], method: Method) -> None:
    """Orthogonalize in place contiguous (B, r, c) tensors of dtype `method.wire` on one device."""
    prepare(batches, method)()


@torch.no_grad()
def prepare(batches: Sequence[Tensor], method: Method) -> Callable[[], None]:
    """Return a call that does `orthogonalize_` on these tensors, with every view made once.

    The workspace has memory only during a call, so any number of prepared calls can be kept.
    """
    assert all(b.ndim == 3 and b.is_contiguous() and b.dtype == method.wire for b in batches)
    chunks = list(_chunks([batch for batch in batches if batch.numel()]))
    if not chunks:
        return lambda: None
    size = max(sum(_sizes(chunk, method)) for chunk in chunks)
    workspace = torch.empty(size, dtype=method.dtype, device=batches[0].device)
    calls = [call for chunk in chunks for call in _Chunk.of(chunk, method, workspace).calls()]
    storage = workspace.untyped_storage()
    storage.resize_(0)

    def run() -> None:
        storage.resize_(size * method.dtype.itemsize)
        with torch.no_grad(), torch.autocast(workspace.device.type, enabled=False):
            for call in calls:
                call()
        storage.resize_(0)  # not after an error, whose traceback may print the views

    return run


def _chunks(batches: list[Tensor]) -> Iterator[list[Tensor]]:
    for n in sorted({min(batch.shape[1:]) for batch in batches}):
        group = [batch for batch in batches if min(batch.shape[1:]) == n]
        limit = max(1, CPU_CHUNK // n**2) if group[0].is_cpu else sum(map(len, group))
        chunk: list[Tensor] = []
        for piece in (piece for batch in group for piece in batch.split(limit)):
            if sum(map(len, chunk)) + len(piece) > limit:
                yield chunk
                chunk = []
            chunk.append(piece)
        yield chunk


def _sizes(pieces: list[Tensor], method: Method) -> list[int]:
    """The elements that a chunk takes from the workspace: all its slots, then each spare copy."""
    gram = sum(map(len, pieces)) * min(pieces[0].shape[1:]) ** 2
    slot, *spares = (n + -n % ALIGNMENT for n in (gram, *(piece.numel() for piece in pieces)))
    return [method.slots * slot, *spares]


@dataclass(frozen=True)
class _Chunk:
    method: Method
    pieces: list[Tensor]  # each (B, r, c), in the wire dtype
    spares: list[Tensor]  # like the pieces, in the arithmetic's dtype
    powers: Tensor  # (slots, matrices, n, n): the Gram matrix, then each product
    gram: Tensor  # (matrices, n, n) in float32 or wider: the first one, before it is normalized

    @classmethod
    def of(cls, pieces: list[Tensor], method: Method, workspace: Tensor) -> "_Chunk":
        sizes = _sizes(pieces, method)
        region, *rest = workspace[: sum(sizes)].split(sizes)
        spares = [r[: p.numel()].view(p.shape) for r, p in zip(rest, pieces, strict=True)]
        count, n = sum(map(len, pieces)), min(pieces[0].shape[1:])
        slots = region.view(method.slots, -1)
        powers = slots[:, : count * n * n].unflatten(1, (count, n, n))
        wide = slots[1:].view(-1).view(torch.promote_types(method.dtype, torch.float32))
        return cls(method, pieces, spares, powers, wide[: count * n * n].view(count, n, n))

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """Cut a tensor with one entry for each matrix into a view for each piece."""
        return tensor.split([len(piece) for piece in self.pieces])

    def calls(self) -> Iterator[Call]:
        stages, converts = self.method.stages, self.method.wire != self.method.dtype
        xs, ys = [piece.view(self.method.dtype) for piece in self.pieces], self.spares
        if len(stages) % 2 != converts:  # end in the pieces, or in the spares to convert from them
            xs, ys = ys, xs

        # The matrices keep a peak of 1. Their norm is read off the first Gram matrix and divides
        # the first polynomial instead, which saves two passes over them.
        yield from self.divide_by_peaks(xs)
        yield from self.grams(xs, self.gram)
        norm = self.gram.new_empty(len(self.gram), 1, 1)
        yield from self.squared_norms(norm)
        yield partial(torch.div, self.gram, norm, out=self.powers[0])
        yield norm.rsqrt_
        lift = 1.0
        if self.method.dtype == torch.float16:
            lift = 256.0  # keeps the divided polynomial out of the subnormals
            yield partial(norm.mul_, lift)

        for index, stage in enumerate(stages):
            factors = self.powers[len(stage.products)]
            if index:
                yield from self.grams(xs, self.powers[0])
            yield from self.polynomial(stage)
            if not index:
                yield partial(factors.mul_, norm)
            for x, y, q in zip(xs, ys, self.split(factors), strict=True):
                operands = (q, x) if _is_wide(x) else (x, q.mT)
                yield dense_product(*operands, y, 1.0 if index else 1 / lift)
            xs, ys = ys, xs
        if converts:
            yield from (partial(p.copy_, x) for p, x in zip(self.pieces, xs, strict=True))

    def divide_by_peaks(self, xs: list[Tensor]) -> Iterator[Call]:
        """Bring any finite scale to 1, before anything is squared."""
        peaks = self.gram.new_empty(len(self.gram), 1, 1)
        largest = partial(torch.linalg.vector_norm, ord=torch.inf, dtype=peaks.dtype)
        if peaks.is_cpu:  # where that norm is 25 times slower than these two passes
            ends = self.pieces[0].new_empty(2, *peaks.shape)
            for piece, high, low in zip(self.pieces, *map(self.split, ends), strict=True):
                yield partial(torch.amax, piece, (1, 2), True, out=high)
                yield partial(torch.amin, piece, (1, 2), True, out=low)
            yield partial(largest, ends, dim=0, out=peaks)
        else:
            for piece, peak in zip(self.pieces, self.split(peaks), strict=True):
                yield partial(largest, piece, dim=(1, 2), keepdim=True, out=peak)
        yield partial(peaks.clamp_min_, torch.finfo(peaks.dtype).tiny)
        for piece, peak, x in zip(self.pieces, self.split(peaks), xs, strict=True):
            yield partial(torch.div, piece, peak, out=x)

    def squared_norms(self, out: Tensor) -> Iterator[Call]:
        """Bound the largest eigenvalue of each Gram matrix."""
        if self.method.polynomials is None:
            # Its Frobenius norm is tighter than its trace. Rows go first, as one long sum drifts.
            norm = partial(torch.linalg.vector_norm, keepdim=True)
            yield lambda: norm(norm(self.gram, dim=2), dim=1, out=out)
        else:
            yield partial(torch.sum, self.gram.diagonal(0, 1, 2), 1, out=out.view(-1))
        yield partial(out.clamp_min_, 1.0)  # a peak of 1 ensures this, so it only catches zero

    def grams(self, xs: list[Tensor], out: Tensor) -> Iterator[Call]:
        for x, gram in zip(xs, self.split(out), strict=True):
            wide = x if _is_wide(x) else x.mT
            yield symmetric_product(wide, wide.mT, gram, Epilogue())

    def polynomial(self, stage: Stage) -> Iterator[Call]:
        """Fill `powers[1:]` from the Gram matrices in `powers[0]`."""
        for done, product in enumerate(stage.products, 1):
            left = self.powers[done - 1, :, :, : None if product.alpha else 0]
            right = left if stage.squares or not product.alpha else self.powers[0]
            weights = torch.tensor(product.weights, dtype=self.gram.dtype, device="cpu")
            epilogue = Epilogue(
                product.alpha,
                stage.shift if done == len(stage.products) else 0.0,
                self.powers[: len(weights)],
                weights.to(left.device, non_blocking=True),
            )
            yield symmetric_product(left, right.mT, self.powers[done], epilogue)


def _is_wide(x: Tensor) -> bool:
    return x.shape[1] <= x.shape[2]
