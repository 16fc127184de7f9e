"""A model of awkward shapes whose loss is linear in its weights, so its gradients are known.

Weights and gradients are small integers over a power of two. They survive half precision and
averaging exactly, so that any difference between two engines is the optimizer's.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from muon_dist.layouts.dtensor import is_dtensor

Shapes = Mapping[str, tuple[tuple[int, ...], dict[str, Any]]]
MUON, ADAMW = {"use_muon": True}, {"use_muon": False}

SHAPES: Shapes = {  # each weight's shape, and the keys of its group
    "table": ((11, 6), ADAMW),
    "square": ((12, 12), MUON),
    "tall": ((37, 10), MUON),
    "bias": ((7,), {**ADAMW, "weight_decay": 0.0}),
    "wide": ((6, 29), MUON),
    "twin": ((12, 12), MUON),
    "two_rows": ((2, 9), MUON),
    "one_row": ((1, 13), MUON),
    "conv": ((5, 3, 2, 3), MUON),
    "gain": ((1,), {**ADAMW, "weight_decay": 0.0}),
    "qkv": ((21, 8), {**MUON, "split": 3}),
    "grouped": ((14, 8), {**MUON, "split": [8, 3, 3]}),
    "in_out": ((7, 15), {**MUON, "split": 3, "transposed": True}),
    "experts": ((3, 5, 8), {**MUON, "split": 2, "stacked": True, "transposed": True}),
    "lone": ((1, 2), {**MUON, "momentum": 0.5, "nesterov": False}),  # leaves ranks only padding
}


def _integers(shape: tuple[int, ...], *seed: object) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    return torch.randint(-8, 9, shape, generator=generator, device="cpu").float()


def initial(name: str, shape: tuple[int, ...]) -> Tensor:
    return _integers(shape, name) / 32


def gradient(name: str, shape: tuple[int, ...], step: int, rank: int = 0, ranks: int = 1) -> Tensor:
    """One rank's gradient; the mean over any number of ranks is that of a single process."""
    own, neighbours = (_integers(shape, name, step, r % ranks) for r in (rank, rank + 1))
    return (_integers(shape, name, step) + own - neighbours) * 3 / 64


class Weight(nn.Module):
    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.name, self.shape = name, shape
        self.weight = nn.Parameter(initial(name, shape))

    def forward(self, loss: Tensor, step: int, rank: int, ranks: int) -> Tensor:
        weight: Any = self.weight
        weight = weight.full_tensor() if is_dtensor(weight) else weight
        wanted = gradient(self.name, self.shape, step, rank, ranks).to(weight.device)
        return loss + (weight * wanted).sum()


class Probe(nn.Module):
    """Three blocks of weights, so that an engine can shard them in several units."""

    def __init__(self, shapes: Shapes = SHAPES) -> None:
        super().__init__()
        self.shapes = shapes
        names = list(shapes)
        self.blocks = nn.ModuleList(
            Block({name: Weight(name, shapes[name][0]) for name in names[i::3]})
            for i in range(min(3, len(names)))
        )

    def forward(self, loss: Tensor, step: int, rank: int = 0, ranks: int = 1) -> Tensor:
        for block in self.blocks:
            loss = block(loss, step, rank, ranks)
        return loss

    def weights(self) -> dict[str, nn.Parameter]:
        found = {m.name: m.weight for m in self.modules() if isinstance(m, Weight)}
        return {name: found[name] for name in self.shapes}

    def groups(self) -> list[dict[str, Any]]:
        groups: dict[str, dict[str, Any]] = {}
        for name, weight in self.weights().items():
            keys = self.shapes[name][1]
            groups.setdefault(repr(keys), {**keys, "params": []})["params"].append(weight)
        return list(groups.values())


class Block(nn.Module):
    def __init__(self, weights: Mapping[str, Weight]) -> None:
        super().__init__()
        for name, weight in weights.items():
            self.add_module(name, weight)

    def forward(self, loss: Tensor, step: int, rank: int, ranks: int) -> Tensor:
        for weight in self.children():
            loss = weight(loss, step, rank, ranks)
        return loss
