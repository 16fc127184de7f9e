"""What every engine's layout is reduced to."""

from dataclasses import dataclass
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from muon_dist.entry import Entry
from muon_dist.geometry import Fragment, flat_fragment


@dataclass(frozen=True, eq=False)
class Placed:
    """One tensor in `param_groups`, and the fragments of parameters that it holds on this rank."""

    tensor: Tensor
    members: list[tuple[Entry, Fragment]]  # offsets count from the local tensor's start
    layout: str  # for people
    device: torch.device  # where the model computes; an offloaded tensor lies elsewhere
    process_group: dist.ProcessGroup | None = None  # if the engine has one of its own
    master: bool = False  # a copy that the engine made, whose gradient the engine has clipped
    adam_keys: bool = False  # the engine's checkpoints want AdamW's keys in every state
    stateless: bool = False  # the engine's checkpoints want no state here

    @property
    def has_adamw(self) -> bool:
        return not all(entry.use_muon for entry, _ in self.members)


def flat_member(entry: Entry, start: int, stop: int, offset: int = 0) -> tuple[Entry, Fragment]:
    """Elements [start, stop) of a flattened parameter, if its element `start` lies at `offset`.

    The range may reach past either end of the parameter, into its neighbours or padding.
    """
    first, last = max(start, 0), min(stop, prod(entry.shape))
    parts = flat_fragment(entry.shape, entry.stacked, first, last)
    return entry, tuple(p._replace(offset=p.offset + offset + first - start) for p in parts)
