"""Who orthogonalizes which matrix, in which bucket, and where its pieces lie on the way.

Everything here is a pure function of what all ranks know, so they reach the same plan without
talking, and a plan for any number of ranks can be made on one machine.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

from muon_dist.geometry import Box, Fragment, Part, Region, overlaps

MAX_PADDING = 1.04  # an all-gather pads each rank's share to the largest; past this, broadcast


@dataclass(frozen=True)
class Holders:
    """How one parameter lies over the ranks: `fragments[rank]`."""

    fragments: Sequence[Fragment]

    @cached_property
    def replicas(self) -> list[list[int]]:
        """For each rank, the ranks that hold the same elements, itself included."""
        same: dict[tuple[Box, ...], list[int]] = defaultdict(list)
        sets = [same[tuple(part.box for part in fragment)] for fragment in self.fragments]
        for rank, ranks in enumerate(sets):
            ranks.append(rank)
        return sets

    @cached_property
    def shards(self) -> list[list[int]]:
        """The distinct sets of replicas that hold anything."""
        return [r for rank, r in enumerate(self.replicas) if r[0] == rank and self.fragments[rank]]

    @cached_property
    def _seats(self) -> dict[int, int]:
        return {rank: seat for ranks in self.shards for seat, rank in enumerate(ranks)}

    def sends(self, rank: int, owner: int) -> bool:
        """Whether `rank` is the replica of its fragment that serves `owner`.

        That is the one in the owner's own shard group, which under HSDP is on the owner's node.
        """
        ranks = self.replicas[rank]
        return ranks[self._seats.get(owner, owner) % len(ranks)] == rank

    def has_whole(self, rank: int, box: Box) -> bool:
        return sum(b.numel for _, b in overlaps(self.fragments[rank], box)) == box.numel

    def homes(self, box: Box) -> Sequence[int]:
        """The ranks on which a matrix lies whole."""
        for ranks in self.shards:
            if any(overlaps(self.fragments[ranks[0]], box)):
                return ranks if self.has_whole(ranks[0], box) else ()
        return ()


@dataclass(frozen=True)
class Matrix:
    parameter: int
    box: Box
    holders: Holders
    method: Hashable  # matrices share a bucket only if this is equal
    flops: int
    scratch: int  # bytes per rank if every rank owns one such matrix


Bucket = list[list[Matrix]]
"""The matrices that each rank owns, equal shapes next to each other."""


def deal(matrices: Sequence[Matrix], ranks: int, budget: int) -> list[Bucket]:
    """Deal matrices round-robin, costliest first and always to the least loaded rank.

    A bucket ends when a rank's scratch would pass `budget`; cheaper matrices then level it, since
    every rank waits for the slowest. Equal matrices are interchangeable, so each takes a seat on a
    rank that already holds it whole where one is free.
    """
    classes: dict[Hashable, dict[tuple[int, ...], list[Matrix]]] = defaultdict(dict)
    for m in matrices:
        classes[m.method].setdefault((m.flops, m.box.rows, m.box.cols, m.scratch), []).append(m)
    buckets: list[Bucket] = []
    totals = [0] * ranks
    for by_size in classes.values():
        ordered = [by_size[key] for key in sorted(by_size, reverse=True)]
        limit = max(budget, *(equal[0].scratch for equal in ordered))
        seats: list[list[tuple[int, int]]] = [[] for _ in ordered]  # (bucket, rank)
        while any(len(taken) < len(equal) for taken, equal in zip(seats, ordered, strict=True)):
            _fill(len(buckets), ordered, seats, totals, limit)
            buckets.append([[] for _ in range(ranks)])
        for equal, taken in zip(ordered, seats, strict=True):
            for (bucket, rank), matrix in zip(taken, _seat(equal, taken, ranks), strict=True):
                buckets[bucket][rank].append(matrix)
    return buckets


def _fill(
    bucket: int,
    ordered: list[list[Matrix]],
    seats: list[list[tuple[int, int]]],
    totals: list[int],
    limit: int,
) -> None:
    """Add one bucket's seats to `seats`, and its work to each rank's total."""
    heap = sorted((0, total, rank, 0) for rank, total in enumerate(totals))
    level, full = 0, False
    for equal, taken in zip(ordered, seats, strict=True):
        flops, scratch = equal[0].flops, equal[0].scratch
        while len(taken) < len(equal):
            load, _, rank, used = heap[0]
            if used + scratch > limit or (full and load + flops > level):
                full = True
                break
            taken.append((bucket, rank))
            totals[rank] += flops
            level = max(level, load + flops)
            heapq.heapreplace(heap, (load + flops, totals[rank], rank, used + scratch))


def _seat(equal: list[Matrix], seats: list[tuple[int, int]], ranks: int) -> list[Matrix]:
    """The matrices in the order of their seats: at home where possible, else in turn."""
    free: dict[int, deque[int]] = defaultdict(deque)
    for seat, (_, rank) in enumerate(seats):
        free[rank].append(seat)
    seated, away = {}, deque[Matrix]()
    for matrix in equal:
        homes = matrix.holders.homes(matrix.box)
        open_homes = [free[rank] for rank in homes if free[rank]] if len(homes) < ranks else []
        if open_homes:
            seated[min(open_homes, key=lambda queue: queue[0]).popleft()] = matrix
        else:
            away.append(matrix)
    return [seated.get(seat) or away.popleft() for seat in range(len(seats))]


class Piece(NamedTuple):
    """A rectangle that this rank holds, and where it goes in the bucket's buffer."""

    matrix: Matrix
    local: Region  # in the rank's fragment
    direction: Region | None  # None if another replica sends it
    update: Region


class Trip(NamedTuple):
    """One all-to-all, seen from one rank, as elements per peer."""

    as_holder: list[int]
    as_owner: list[int]
    copies: list[tuple[Region, Region]]  # (in a whole matrix, on the wire)


@dataclass(frozen=True)
class Transfer:
    """One rank's part in one bucket, as offsets into a buffer of `size` elements.

    The buffer holds the rank's own matrices whole, then what it exchanges as a holder, then what
    it exchanges as an owner. If every rank holds every matrix, it is instead each rank's share in
    turn, and `shares` has their sizes.
    """

    method: Hashable
    pieces: list[Piece]
    batches: list[tuple[int, tuple[int, int, int]]]  # (offset, (count, rows, cols))
    size: int
    holder_start: int = 0
    owner_start: int = 0
    gather: Trip | None = None
    scatter: Trip | None = None
    shares: list[int] | None = None

    @property
    def communicates(self) -> bool:
        return bool(self.gather or self.scatter or self.shares)


def transfer(bucket: Bucket, rank: int) -> Transfer:
    ranks = len(bucket)
    owned = [(owner, m) for owner, matrices in enumerate(bucket) for m in matrices]
    method = owned[0][1].method
    at_home = all(m.holders.has_whole(owner, m.box) for owner, m in owned)
    copies = {len(m.holders.replicas[owner]) for owner, m in owned}
    if at_home and copies == {ranks}:
        return _replicated(bucket, rank, method)

    mine = _lay_out(bucket[rank], 0)
    gather, scatter = Trip([0] * ranks, [0] * ranks, []), Trip([0] * ranks, [0] * ranks, [])
    pieces = [
        Piece(m, part.region(box), whole.region(box), whole.region(box))
        for m, whole in mine
        for part, box in overlaps(m.holders.fragments[rank], m.box)
    ]
    holder_start = sent = received = sum(m.box.numel for m in bucket[rank])
    for owner, m in owned:
        if owner == rank:
            continue
        for part, box in overlaps(m.holders.fragments[rank], m.box):
            direction = None
            if m.holders.sends(rank, owner):
                direction = _packed(box, sent)
                sent += box.numel
                gather.as_holder[owner] += box.numel
            pieces.append(Piece(m, part.region(box), direction, _packed(box, received)))
            received += box.numel
            scatter.as_holder[owner] += box.numel

    owner_start = sent = received
    for holder in range(ranks):
        if holder == rank:
            continue
        for m, whole in mine:
            for _, box in overlaps(m.holders.fragments[holder], m.box):
                if m.holders.sends(holder, rank):
                    gather.copies.append((whole.region(box), _packed(box, received)))
                    received += box.numel
                    gather.as_owner[holder] += box.numel
                scatter.copies.append((whole.region(box), _packed(box, sent)))
                sent += box.numel
                scatter.as_owner[holder] += box.numel
    return Transfer(
        method,
        pieces,
        _batches(mine),
        sent,
        holder_start,
        owner_start,
        gather=None if at_home else gather,
        scatter=None if at_home and copies == {1} else scatter,
    )


def _replicated(bucket: Bucket, rank: int, method: Hashable) -> Transfer:
    shares = [sum(m.box.numel for m in matrices) for matrices in bucket]
    if max(shares) * len(shares) <= MAX_PADDING * sum(shares):
        shares = [max(shares)] * len(shares)
    starts = list(accumulate(shares, initial=0))
    wholes = list(map(_lay_out, bucket, starts))
    pieces = [
        Piece(m, part.region(box), place if owner == rank else None, place)
        for owner, laid in enumerate(wholes)
        for m, whole in laid
        for part, box in overlaps(m.holders.fragments[rank], m.box)
        for place in [whole.region(box)]
    ]
    exchanged = shares if len(shares) > 1 else None
    return Transfer(method, pieces, _batches(wholes[rank]), starts[-1], shares=exchanged)


def _packed(box: Box, offset: int) -> Region:
    return Region(offset, box.rows, box.cols, box.cols)


def _lay_out(matrices: list[Matrix], offset: int) -> list[tuple[Matrix, Part]]:
    laid = []
    for matrix in matrices:
        laid.append((matrix, Part(matrix.box, offset, matrix.box.cols)))
        offset += matrix.box.numel
    return laid


def _batches(laid: list[tuple[Matrix, Part]]) -> list[tuple[int, tuple[int, int, int]]]:
    runs = groupby((whole for _, whole in laid), key=lambda w: (w.box.rows, w.box.cols))
    return [(run[0].offset, (len(run), *shape)) for shape, g in runs for run in [list(g)]]
