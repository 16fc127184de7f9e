"""A model that is nothing but weights, whose gradients have known polar factors."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.shapes import Shape

DECAY = 0.9  # σ_k = k^−0.9 makes ‖G‖_F / σ₁ about 1.35; real momentum has 1.1 to 1.9


@cache
def spiked(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """A gradient and its polar factor. Gaussian matrices would flatter every method."""
    generator, n = torch.Generator(device).manual_seed(0), min(shape)
    u, v = (
        torch.linalg.qr(torch.randn(side, n, generator=generator, device=device)).Q
        for side in shape
    )
    return u * torch.arange(1, n + 1, device=device) ** -DECAY @ v.T, u @ v.T


class _Inject(torch.autograd.Function):
    """Gives weight number `index` its shape's gradient, rolled by `index` rows to tell it apart."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, weight: Tensor, index: int) -> Tensor:
        ctx.shape, ctx.index = tuple(weight.shape), index
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, Tensor, None]:
        return slope, spiked(ctx.shape, slope.device)[0].roll(ctx.index, 0), None


class Block(nn.Module):
    def __init__(self, shapes: list[Shape], numbers: Iterable[int], device: torch.device) -> None:
        super().__init__()
        self.numbers = {}
        for shape, index in zip(shapes, numbers, strict=False):
            self.numbers[f"w{index}"] = index
            self.register_parameter(f"w{index}", nn.Parameter(torch.zeros(shape, device=device)))

    def forward(self, loss: Tensor) -> Tensor:
        for name, index in self.numbers.items():
            loss = _Inject.apply(loss, getattr(self, name), index)
        return loss


class Stack(nn.Module):
    """The weights start at zero, so after one step they are the update itself."""

    def __init__(self, shapes: list[list[Shape]], device: torch.device) -> None:
        super().__init__()
        numbers = count()
        self.blocks = nn.Sequential(*(Block(block, numbers, device) for block in shapes))

    def forward(self, loss: Tensor) -> Tensor:
        return self.blocks(loss)


def quality(weights: Iterable[Tensor], step: Callable[[int, int], float]) -> dict[str, float]:
    """Score the first update O, of length `step(rows, cols)`, against G's polar factor P.

    efficiency = ⟨G, O⟩ / (‖G‖_nuclear·‖O‖₂), a mean over the shapes;
    distance = ‖O − P‖_F / ‖P‖_F, a mean over all matrices.
    """
    efficiencies, distances = {}, []
    for index, weight in enumerate(weights):
        rows, cols = weight.shape
        grad, polar = spiked((rows, cols), weight.device)
        update = weight.detach().roll(-index, 0) / -step(rows, cols)
        if not update.isfinite().all() or not update.any():
            raise ArithmeticError(f"its first step left weight {index} unchanged or not finite")
        distances.append(float((update - polar).norm() / polar.norm()))
        if (rows, cols) not in efficiencies:
            gram = update @ update.T if rows <= cols else update.T @ update
            spectral = torch.linalg.eigvalsh(gram)[-1].sqrt()
            efficiencies[rows, cols] = float(
                (grad * update).sum() / (grad * polar).sum() / spectral
            )
    return {
        "efficiency": sum(efficiencies.values()) / len(efficiencies),
        "distance": sum(distances) / len(distances),
        "worst_distance": max(distances),
    }
