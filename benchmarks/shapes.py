"""The hidden matrices of each model, generated from its few dimensions."""

from collections.abc import Callable
from typing import NamedTuple

Shape = tuple[int, int]
Weight = tuple[int, int, int]  # how many matrices are fused in it, and the rows and columns of one


class Model(NamedTuple):
    width: int
    blocks: int
    block: Callable[[int, int], list[Weight]]  # from the width and the block's index


def _mlp(d: int, hidden: int) -> list[Weight]:
    return [(1, hidden, d), (1, d, hidden)]


def _trellis_attention(d: int) -> list[Weight]:
    return [(3, d, d), (1, d, d), (1, d, d), (2, d, 1024), (1, d, d)]


def _dit(d: int, _: int) -> list[Weight]:
    return [(1, d, 256), (6, d, d), *[(1, d, d)] * 5, *_mlp(d, 4 * d)]


def _hunyuan(d: int, index: int) -> list[Weight]:
    skip = [(1, d, 2 * d)] if index > 10 else []
    experts = 9 if index >= 15 else 1
    return [*[(1, d, d)] * 6, *[(1, d, 1024)] * 2, *skip, *_mlp(d, 4 * d) * experts]


def _gqa(d: int, _: int) -> list[Weight]:
    return [*[(1, d, d), (1, d // 4, d)] * 2, (1, 4 * d, d), *_mlp(d, 4 * d)]


def _resnet50(d: int, index: int) -> list[Weight]:
    """Kernels are stored flattened, since several peers take 2-D weights alone."""
    inner = d // 8 << sum(index >= first for first in (3, 7, 13))
    return [(1, inner, 4 * inner), (1, inner, 9 * inner), (1, 4 * inner, inner)]


def _distinct(d: int, index: int) -> list[Weight]:
    """No two of the 20 share a short side, so nothing can be batched."""
    ranks = range(5 * index, 5 * index + 5)
    shapes = [(d // 2 + k * d // 32, d + k * d // 8) for k in ranks]
    return [(1, m, n) if i % 2 else (1, n, m) for i, (n, m) in enumerate(shapes)]


MODELS = {
    "trellis2": Model(1536, 30, lambda d, _: [*_trellis_attention(d), *_mlp(d, 8192)]),
    "trellis1": Model(1024, 24, lambda d, _: [*_trellis_attention(d), *_mlp(d, 4 * d), (6, d, d)]),
    "dit-xl2": Model(1152, 28, _dit),
    "hunyuan3d": Model(2048, 21, _hunyuan),
    "gqa": Model(2048, 16, _gqa),
    "convnet": Model(512, 16, _resnet50),
    "distinct": Model(2048, 4, _distinct),
}


def blocks_of(name: str, width: int | None, blocks: int | None, split: bool) -> list[list[Shape]]:
    """Each block's shapes, with every side scaled by the same factor."""
    model = MODELS[name]

    def shapes(parts: int, *sides: int) -> list[Shape]:
        rows, cols = (max(2, round(s * (width or model.width) / model.width)) for s in sides)
        return [(rows, cols)] * parts if split else [(parts * rows, cols)]

    return [
        [shape for weight in model.block(model.width, index) for shape in shapes(*weight)]
        for index in range(blocks or model.blocks)
    ]
