"""What was decided, as text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import prod

from muon_dist.bucket import Budget, Member, deal_members
from muon_dist.catalog import Group, method_of
from muon_dist.entry import Entry
from muon_dist.exchange import Peers
from muon_dist.geometry import Box
from muon_dist.layouts.placed import Placed, flat_member
from muon_dist.plan import Bucket, Holders, Matrix
from muon_dist.program import Program
from muon_dist.state import is_active

Dealt = tuple[Sequence[Member], Sequence[Bucket]]


def digest(entries: Sequence[Entry], ranks: int) -> str:
    muon = [entry for entry in entries if entry.use_muon]
    share = sum(prod(e.shape) for e in muon) / max(1, sum(prod(e.shape) for e in entries))
    return (
        f"Muon on {len(muon)} weights ({sum(len(e.boxes) for e in muon)} matrices, {share:.1%} of "
        f"all elements) and AdamW on {len(entries) - len(muon)} tensors, over {ranks} rank(s)"
    )


def after_set_up(entries: Sequence[Entry], programs: Sequence[Program]) -> str:
    placed = [p for program in programs for p in program.placed]
    dealt = [(program.members, program.buckets) for program in programs]
    return _summary(entries, placed, dealt, programs[0].peers.size)


def before_set_up(
    groups: Sequence[tuple[Group, Sequence[Entry]]],
    placed: Sequence[Placed],
    peers: Peers,
    bucket_bytes: int | None,
) -> str:
    """Deal the matrices as if they were replicated, since the others' fragments are not known."""
    members = [
        Member(entry, Holders([whole] * peers.size), method_of(group, peers.device))
        for group, entries in groups
        for entry in entries
        if is_active(entry.param)
        for _, whole in [flat_member(entry, 0, prod(entry.shape))]
    ]
    buckets = deal_members(members, peers.size, Budget.of(bucket_bytes, peers.device))
    all_entries = [entry for _, entries in groups for entry in entries]
    text = _summary(all_entries, placed, [(members, buckets)], peers.size)
    return text + "\nOwners are provisional until the first step." * (peers.size > 1)


def _summary(
    entries: Sequence[Entry], placed: Sequence[Placed], dealt: Sequence[Dealt], ranks: int
) -> str:
    layout = {
        entry: "replicated" if p.layout == "whole" and ranks > 1 else p.layout
        for p in placed
        for entry, _ in p.members
    }
    owners: dict[Entry, dict[Box, int]] = defaultdict(dict)
    loads: list[list[Matrix]] = [[] for _ in range(ranks)]
    for members, buckets in dealt:
        for bucket in buckets:
            for rank, matrices in enumerate(bucket):
                loads[rank] += matrices
                for matrix in matrices:
                    owners[members[matrix.parameter].entry][matrix.box] = rank
    rows = [("parameter", "shape", "rule", "matrices", "layout", "owner", "why")]
    for e in entries:
        shapes = Counter(f"{box.rows}×{box.cols}" for box in e.boxes)
        matrices_text = ", ".join(f"{count} of {shape}" for shape, count in shapes.items())
        owned = [str(owners[e][box]) for box in e.boxes] if e in owners else []
        rows.append(
            (
                e.name,
                "×".join(map(str, e.shape)) or "scalar",
                "Muon" if e.use_muon else "AdamW",
                matrices_text or "-",
                layout.get(e, "-") if is_active(e.param) else "frozen",
                ",".join(owned[:8] + ["..."] * (len(owned) > 8)) or "-",
                e.reason,
            )
        )
    total = max(1, sum(matrix.flops for load in loads for matrix in load))
    load_rows = [("rank", "matrices", "GFLOP", "share")]
    for rank, load in enumerate(loads):
        flops = sum(matrix.flops for matrix in load)
        load_rows.append((str(rank), str(len(load)), f"{flops / 1e9:.3g}", f"{flops / total:.1%}"))
    return "\n\n".join([digest(entries, ranks), table(rows), table(load_rows)])


def table(rows: Iterable[Sequence[str]]) -> str:
    listed = list(rows)
    widths = [max(map(len, column)) for column in zip(*listed, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in listed)
