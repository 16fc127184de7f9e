"""The tensors that a step works on, as plain local ones."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muon_dist.guard import Verdict
from muon_dist.scratch import Scratch


class Operands(NamedTuple):
    """What lasts from step to step: one item for each tensor in `param_groups`."""

    weights: Sequence[Tensor]
    exp_avg: Sequence[Tensor]
    exp_avg_sq: Sequence[Tensor]
    step: Sequence[Tensor]
    compensation: Sequence[Tensor | None]
    scratch: Scratch

    def kind(self, index: int) -> tuple[torch.device, torch.dtype]:
        """Tensors can share a multi-tensor call if this is equal."""
        return self.weights[index].device, self.weights[index].dtype

    def workspace(self, name: str, index: int) -> Callable[[int], Tensor]:
        """A source of full-precision scratch memory on the device of tensor `index`."""
        like = self.exp_avg[index]
        return lambda numel: self.scratch.take(name, numel, like.dtype, like.device)


class Step(NamedTuple):
    """What is new in each step."""

    grads: Sequence[Tensor | None]
    groups: Sequence[dict[str, Any]]
    verdicts: dict[torch.device, Verdict]


def learning_rate(group: dict[str, Any], device: torch.device) -> Any:
    """A float, or a float32 tensor on the device where reading it would make the host wait."""
    lr = group["lr"]
    if isinstance(lr, Tensor) and not lr.is_cpu and device.type != "cpu":
        return lr.to(device, torch.float32).reshape(())
    return float(lr)
