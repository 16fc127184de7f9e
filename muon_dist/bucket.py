"""Steps 1 to 5 for one bucket, bound to this rank's tensors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from muon_dist import polar
from muon_dist.entry import Entry
from muon_dist.exchange import IN_FLIGHT, Exchange, Peers
from muon_dist.kernels.elementwise import Lane
from muon_dist.kernels.elementwise_choice import passes_for
from muon_dist.operands import Operands, Step, learning_rate
from muon_dist.plan import Bucket, Holders, Matrix, Transfer, deal
from muon_dist.spans import bounded

DEFAULT_BYTES = {"cpu": 16 << 20}  # a GPU needs larger batches to be busy
DEFAULT_GPU_BYTES = 512 << 20


class Member(NamedTuple):
    """A parameter in the plan."""

    entry: Entry
    holders: Holders
    method: polar.Method
    adjust_lr_fn: str = "none"
    tensor: int = 0
    group: int = 0


class Budget(NamedTuple):
    """How `bucket_bytes` is shared out."""

    buckets: int  # bytes for the buckets in flight and the products' temporaries
    stage: int  # elements in each of two float32 work spaces of the elementwise passes

    @classmethod
    def of(cls, bucket_bytes: int | None, device: torch.device) -> "Budget":
        total = bucket_bytes or DEFAULT_BYTES.get(device.type, DEFAULT_GPU_BYTES)
        return cls(total * 3 // 4, max(1, total // 32))


def deal_members(members: Sequence[Member], ranks: int, budget: Budget) -> list[Bucket]:
    matrices = []
    for index, (entry, holders, method, *_) in enumerate(members):
        replicas = max(map(len, holders.shards), default=1)
        # A bucket in flight has the matrix, the pieces held of others' and the pieces sent back.
        copies = ranks if replicas == ranks else 1 + 2 * replicas
        copies *= IN_FLIGHT if ranks > 1 else 1
        for box in entry.boxes:
            on_wire = copies * box.numel * method.wire.itemsize
            scratch = on_wire + method.scratch_bytes(box.rows, box.cols)
            flops = method.flops(box.rows, box.cols)
            matrices.append(Matrix(index, box, holders, method, flops, scratch))
    return deal(matrices, ranks, budget.buckets)


class BucketJob:
    def __init__(
        self,
        transfer: Transfer,
        slot: int,
        members: Sequence[Member],
        operands: Operands,
        peers: Peers,
        limit: int,
    ) -> None:
        method: Any = transfer.method
        buffer = operands.scratch.take(slot, transfer.size, method.wire, peers.device)
        self.exchange = Exchange(transfer, buffer, peers)
        self._compute: Callable[[], None] = polar.prepare(self.exchange.batches, method)
        alike = defaultdict(list)
        for piece in sorted(transfer.pieces, key=lambda piece: piece.matrix.parameter):
            member = members[piece.matrix.parameter]
            scale = member.entry.scale(member.adjust_lr_fn, piece.matrix.box)
            lane = Lane(member.tensor, piece.local, piece.direction, piece.update)
            alike[member.group, scale, operands.kind(member.tensor)].append(lane)
        self._passes = [
            (passes_for(run, operands, buffer), group, scale, device)
            for (group, scale, (device, _)), lanes in alike.items()
            for run in bounded(lanes, (lane.local.numel for lane in lanes), limit)
        ]

    def pack(self, step: Step) -> None:
        for passes, index, _, device in self._passes:
            group = step.groups[index]
            momentum = float(group["momentum"])
            passes.pack(step.grads, momentum, group["nesterov"], step.verdicts[device])

    def compute(self) -> None:
        self._compute()

    def unpack(self, step: Step) -> None:
        for passes, index, scale, device in self._passes:
            group = step.groups[index]
            lr, decay = learning_rate(group, device), float(group["weight_decay"])
            passes.unpack(step.grads, lr, scale, decay, step.verdicts[device])
