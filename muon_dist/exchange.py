"""Carries out a plan: moves pieces to their owners and back, several buckets at a time.

All traffic goes through one process group, so every rank issues its collectives in one order.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from muon_dist.plan import Transfer
from muon_dist.scratch import Copies, window

IN_FLIGHT = 3  # one bucket arrives and one leaves while a third is computed
FEW_RANKS = 8  # up to here, one direct exchange replaces the many hops of gloo's all-reduce
T = TypeVar("T")


class Peers:
    """The ranks that share an optimizer; with no group, a single process."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, device
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)

    def share(self, value: T) -> list[T]:
        """Every rank's value. For set-up only: it makes the host wait."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def sum(self, tensor: Tensor) -> None:
        """Sum a short vector in place."""
        if self.group is None:
            return
        if tensor.is_cpu and self.size <= FEW_RANKS:
            everyones = tensor.new_empty(self.size, len(tensor))
            dist.all_to_all_single(everyones, tensor.repeat(self.size, 1), group=self.group)
            torch.sum(everyones, 0, out=tensor)
        else:
            dist.all_reduce(tensor, group=self.group)

    def connect(self) -> None:
        """Open NCCL's peer connections now, while no other collective is in flight."""
        if self.group is not None:
            sent, received = torch.zeros(2, self.size, device=self.device)
            dist.all_to_all_single(received, sent, group=self.group)


class Exchange:
    """One bucket's two trips, on views of its buffer that are made once."""

    def __init__(self, transfer: Transfer, buffer: Tensor, peers: Peers) -> None:
        self.batches = [
            buffer[offset : offset + count * rows * cols].view(count, rows, cols)
            for offset, (count, rows, cols) in transfer.batches
        ]
        self._gather: list[Callable[..., Any]] = []
        self._scatter: list[Callable[..., Any]] = []
        self._assemble = self._cut = Copies([], [])
        self._pending: list[Any] = []
        holder, owner = buffer[transfer.holder_start :], buffer[transfer.owner_start :]

        def all_to_all(into: Tensor, receive: list[int], out_of: Tensor, send: list[int]) -> Any:
            views = into[: sum(receive)], out_of[: sum(send)]
            return partial(dist.all_to_all_single, *views, receive, send, group=peers.group)

        if trip := transfer.gather:
            self._gather = [all_to_all(owner, trip.as_owner, holder, trip.as_holder)]
            self._assemble = Copies.of(
                (window(buffer, whole), window(buffer, wire)) for whole, wire in trip.copies
            )
        if trip := transfer.scatter:
            self._scatter = [all_to_all(holder, trip.as_holder, owner, trip.as_owner)]
            self._cut = Copies.of(
                (window(buffer, wire), window(buffer, whole)) for whole, wire in trip.copies
            )
        if transfer.shares:
            self._scatter = _spread(buffer, transfer.shares, peers)

    def start_gather(self) -> None:
        self._pending = [start(async_op=True) for start in self._gather]

    def finish_gather(self) -> None:
        self.wait()
        self._assemble.run()

    def start_scatter(self) -> None:
        self._cut.run()
        self._pending = [start(async_op=True) for start in self._scatter]

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()


def _spread(buffer: Tensor, sizes: list[int], peers: Peers) -> list[Callable[..., Any]]:
    """The collectives that give each rank's share of the buffer to all the others, in place."""
    shares = buffer.split(sizes)
    if len(set(sizes)) == 1:
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return [partial(all_gather, buffer, shares[peers.rank], group=peers.group)]
    return [
        partial(dist.broadcast, share, group=peers.group, group_src=owner)
        for owner, share in enumerate(shares)
        if share.numel()
    ]


class Job(Protocol):
    exchange: Exchange

    def pack(self, step: Any) -> None: ...
    def compute(self) -> None: ...
    def unpack(self, step: Any) -> None: ...


def pipeline(jobs: Sequence[Job], meanwhile: Callable[[T], None], step: T) -> None:
    """Run the buckets so that each one's trips hide behind its neighbours' arithmetic.

    `meanwhile` is other work, which hides the last trip.
    """
    for turn in range(len(jobs) + IN_FLIGHT - 1):
        if turn < len(jobs):
            jobs[turn].pack(step)
            jobs[turn].exchange.start_gather()
        if 0 <= turn - 1 < len(jobs):
            jobs[turn - 1].exchange.finish_gather()
            jobs[turn - 1].compute()
            jobs[turn - 1].exchange.start_scatter()
        if turn == len(jobs):
            meanwhile(step)
        if turn >= 2:
            jobs[turn - 2].exchange.wait()
            jobs[turn - 2].unpack(step)
