"""What a step would cost each rank, from the real planner and with no cluster."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from math import prod
from typing import Literal

import torch

from muon_dist.bucket import Budget, Member, deal_members
from muon_dist.catalog import Group, method_of
from muon_dist.entry import Entry
from muon_dist.exchange import IN_FLIGHT
from muon_dist.geometry import flat_fragment, fragment_numel
from muon_dist.plan import Holders, transfer

Cut = Literal["rows", "flat", "group"]  # as FSDP2, ZeRO-3 and ZeRO-1/2 cut parameters
GPU = torch.device("cuda")


@dataclass
class Load:
    """One rank's step, in FLOPs and bytes."""

    matrices: Counter[tuple[int, int]] = field(default_factory=Counter)
    flops: int = 0
    sent: int = 0
    state: int = 0
    scratch: int = 0


@dataclass(frozen=True)
class Forecast:
    loads: list[Load]
    buckets: int
    imbalance: float  # the busiest rank's FLOPs, summed over the buckets, over the mean


def forecast(
    groups: Sequence[tuple[Group, Sequence[Entry]]],
    ranks: int,
    shards: int,
    cut: Cut = "rows",
    bucket_bytes: int | None = None,
) -> Forecast:
    """For float32 weights on GPUs, cut into `shards` and replicated over the rest of the ranks."""
    loads, budget = [Load() for _ in range(ranks)], Budget.of(bucket_bytes, GPU)
    by_group = [
        [
            Member(entry, holders, method_of(group, GPU))
            for entry, holders in zip(entries, _holders(entries, ranks, shards, cut), strict=True)
        ]
        for group, entries in groups
    ]
    everything = [member for members in by_group for member in members]
    for entry, holders, *_ in everything:
        for load, fragment in zip(loads, holders.fragments, strict=True):
            load.state += fragment_numel(fragment) * (4 if entry.use_muon else 8)
    buckets = busiest = 0
    held = [[0] * (IN_FLIGHT + 1) for _ in range(ranks)]  # each buffer, then the temporaries
    for members in [everything] if cut == "rows" else by_group:  # ZeRO steps group by group
        for index, bucket in enumerate(deal_members(members, ranks, budget)):
            buckets += 1
            busiest += max(sum(m.flops for m in owned) for owned in bucket)
            method = members[next(m for owned in bucket for m in owned).parameter].method
            for rank, (owned, load, sizes) in enumerate(zip(bucket, loads, held, strict=True)):
                plan, shapes = transfer(bucket, rank), [(m.box.rows, m.box.cols) for m in owned]
                load.matrices.update(shapes)
                load.flops += sum(m.flops for m in owned)
                sent = sum(plan.gather.as_holder) if plan.gather else 0
                sent += sum(plan.scatter.as_owner) if plan.scatter else 0
                sent += sum(plan.shares) - plan.shares[rank] if plan.shares else 0  # round a ring
                load.sent += sent * method.wire.itemsize
                slot = index % IN_FLIGHT if ranks > 1 else 0
                sizes[slot] = max(sizes[slot], plan.size * method.wire.itemsize)
                sizes[-1] = max(sizes[-1], sum(method.scratch_bytes(*shape) for shape in shapes))
                load.scratch = sum(sizes)
    total = sum(load.flops for load in loads)
    return Forecast(loads, buckets, busiest * ranks / total if total else 1.0)


def _holders(entries: Sequence[Entry], ranks: int, shards: int, cut: Cut) -> Iterator[Holders]:
    sizes = [prod(entry.shape) for entry in entries]
    for entry, size, offset in zip(entries, sizes, accumulate(sizes, initial=0), strict=False):
        unit = prod(entry.shape[1:]) if cut == "rows" else 1
        step = -(-(sum(sizes) if cut == "group" else size) // unit // shards) * unit
        yield _cut(entry.shape, entry.stacked, offset * (cut == "group"), step, shards, ranks)


@cache
def _cut(
    shape: tuple[int, ...], stacked: bool, offset: int, step: int, shards: int, ranks: int
) -> Holders:
    bounds = [min(max(shard * step - offset, 0), prod(shape)) for shard in range(shards + 1)]
    fragments = [flat_fragment(shape, stacked, *bounds[i : i + 2]) for i in range(shards)]
    return Holders(fragments * (ranks // shards))
