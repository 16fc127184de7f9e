"""Working memory that is allocated once and shared by all buckets."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from muon_dist.geometry import Region


class Scratch:
    """Named buffers that grow to the largest request.

    A buffer grows by resizing its storage, so that the views made earlier follow it.
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}

    def take(self, name: Hashable, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (name, device) not in self._buffers:
            self._buffers[name, device] = torch.empty(0, dtype=torch.uint8, device=device)
        buffer, size = self._buffers[name, device], numel * dtype.itemsize
        if buffer.numel() < size:
            # Zeroed, because padding and the matrices that have no gradient are read unwritten.
            buffer.resize_(size).zero_()
        return buffer[:size].view(dtype)


def window(flat: Tensor, region: Region) -> Tensor:
    """A region of a contiguous tensor, as a 2-D view."""
    stride = region.cols if region.dense else region.stride
    offset = flat.storage_offset() + region.offset
    return flat.as_strided((region.rows, region.cols), (stride, 1), offset)


class Copies(NamedTuple):
    """Pairs of views that are copied in one call."""

    targets: list[Tensor]
    sources: list[Tensor]

    @classmethod
    def of(cls, pairs: Iterable[tuple[Tensor, Tensor]]) -> "Copies":
        listed = list(pairs)
        return cls([target for target, _ in listed], [source for _, source in listed])

    def run(self) -> None:
        if self.targets:
            torch._foreach_copy_(self.targets, self.sources)
