"""Flow matching along x(t) = (1 - t) shape + t noise: the loss and the sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from muon_dist.dit.config import FlowConfig
from muon_dist.dit.data import Batch

Net = Callable[..., Tensor]  # a DiT, perhaps inside an engine's wrapper


@dataclass(frozen=True)
class Problem:
    """A batch with everything random that its loss depends on."""

    tokens: Tensor  # (B, N, C)
    coords: Tensor  # (B, N, 3)
    mask: Tensor | None  # (B, N)
    condition: Tensor
    noise: Tensor  # (B, N, C)
    time: Tensor  # (B,)
    seen: Tensor  # (B,), 0 where the image is hidden
    weight: Tensor  # (B,), 0 for an example that only fills the batch

    def to(self, device: torch.device) -> "Problem":
        """Copy through pinned memory, so that the host does not wait for the GPU."""
        if device.type == "cpu":
            return self
        values = (getattr(self, field.name) for field in fields(self))
        moved: list = [
            v if v is None else v.pin_memory().to(device, non_blocking=True) for v in values
        ]
        return Problem(*moved)


def pose(flow: FlowConfig, batch: Batch, indices: Sequence[int], seed: int) -> Problem:
    """Draw each example's randomness from its index, so that no rank or batch size changes it."""
    noise, logits, seen = np.empty(batch.tokens.shape, np.float32), [], []
    for row, index in enumerate(indices):
        random = np.random.default_rng([seed, index, 1])
        logits.append(random.normal(flow.time_mean, flow.time_std))
        seen.append(float(random.random() >= flow.condition_dropout))
        random.standard_normal(dtype=np.float32, out=noise[row])  # last: padding shifts nothing
    drawn = torch.from_numpy(noise), torch.tensor(logits).sigmoid(), torch.tensor(seen)
    weight = torch.ones(len(indices))
    return Problem(batch.tokens, batch.coords, batch.mask, batch.condition, *drawn, weight)


def total_loss(net: Net, flow: FlowConfig, p: Problem) -> Tensor:
    """The weighted sum over examples of each one's mean squared error on its real tokens."""
    noisy = torch.lerp(p.tokens, p.noise, p.time[:, None, None])
    target = p.noise - p.tokens if flow.target == "velocity" else p.tokens
    prediction = net(noisy, p.time, p.coords, p.mask, p.condition, p.seen)
    errors = (prediction - target).square().mean(dim=-1)  # (B, N)
    losses = errors.mean(-1) if p.mask is None else (errors * p.mask).sum(-1) / p.mask.sum(-1)
    return (losses * p.weight).sum()


@torch.no_grad()
def generate(net: Net, flow: FlowConfig, p: Problem) -> Tensor:
    """Euler steps from the problem's noise to tokens. Its true tokens are not looked at."""
    x, ones = p.noise, torch.ones_like(p.time)
    for remaining in range(flow.sample_steps, 0, -1):
        time = remaining / flow.sample_steps
        prediction = net(x, time * ones, p.coords, p.mask, p.condition, ones)
        if flow.guidance != 1:
            blind = net(x, time * ones, p.coords, p.mask, p.condition, 0 * ones)
            prediction = torch.lerp(blind, prediction, flow.guidance)
        velocity = prediction if flow.target == "velocity" else (x - prediction) / time
        x = x - velocity / flow.sample_steps
    return x
