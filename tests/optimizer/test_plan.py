"""Properties of the pure parts, for any shapes, layouts and numbers of ranks."""

from itertools import pairwise
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from muon_dist.bucket import Budget, Member, deal_members
from muon_dist.entry import Entry
from muon_dist.geometry import flat_fragment, grid_fragment
from muon_dist.layouts.dtensor import _held
from muon_dist.plan import Holders, transfer
from muon_dist.polar import Method

HALF = Method.of(None, None, torch.float16, torch.device("cpu"))


@st.composite
def parameters(draw, ranks):
    """An entry, its fragments, and for each rank the flat indices that it holds, found apart."""
    stacked, transposed = draw(st.booleans()), draw(st.booleans())
    split = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    shape = draw(st.lists(st.integers(1, 5), min_size=2 + stacked, max_size=4))
    shape[stacked + transposed] = sum(split)
    entry = Entry(None, "w", tuple(shape), True, split, stacked, transposed)
    indices = np.arange(prod(shape)).reshape(shape)
    shards = draw(st.sampled_from([n for n in range(1, ranks + 1) if ranks % n == 0]))
    if draw(st.booleans()):
        inner = draw(
            st.lists(st.integers(0, indices.size), min_size=shards - 1, max_size=shards - 1)
        )
        cuts = [0, *sorted(inner), indices.size]
        spans = pairwise(cuts)
        held = [(flat_fragment(shape, stacked, a, b), np.arange(a, b)) for a, b in spans]
    else:
        dim, factor = draw(st.integers(0, len(shape) - 1)), draw(st.integers(1, 2))
        held = []
        for shard in range(shards):
            runs = [[range(size)] for size in shape]
            runs[dim] = _held(runs[dim], [(factor, shards, shard)])
            kept = np.array([i for run in runs[dim] for i in run], dtype=int)
            held.append((grid_fragment(shape, stacked, runs), indices.take(kept, dim).ravel()))
    by_rank = [held[rank % shards] for rank in draw(st.permutations(range(ranks)))]
    return entry, Holders([fragment for fragment, _ in by_rank]), [flat for _, flat in by_rank]


@st.composite
def jobs(draw):
    ranks = draw(st.integers(1, 8))
    return (
        ranks,
        draw(st.lists(parameters(ranks), min_size=1, max_size=6)),
        draw(st.integers(1, 30_000)),
    )


def cells(region):
    return (
        region.offset + np.arange(region.rows)[:, None] * region.stride + np.arange(region.cols)
    ).ravel()


def all_to_all(buffers, sources, sent, targets, received):
    for a, b in np.ndindex(len(buffers), len(buffers)):
        assert sent[a][b] == received[b][a]
        source, target = sources[a] + sum(sent[a][:b]), targets[b] + sum(received[b][:a])
        buffers[b][target : target + sent[a][b]] = buffers[a][source : source + sent[a][b]]


def whole_matrices(entry):
    indices = np.arange(prod(entry.shape)).reshape(entry.shape)
    cuts = np.cumsum(entry.split)[:-1]
    stack = indices if entry.stacked else [indices]
    return [
        m.reshape(len(m), -1) for one in stack for m in np.split(one, cuts, int(entry.transposed))
    ]


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(jobs())
def test_each_element_is_sent_once_and_comes_back_to_its_place(job):
    ranks, params, budget = job
    members = [Member(entry, holders, HALF) for entry, holders, _ in params]
    labels = [[1 + 1000 * i + flat for flat in held] for i, (_, _, held) in enumerate(params)]
    results = [[np.zeros_like(local) for local in by_rank] for by_rank in labels]
    seen, sent = [], 0
    for bucket in deal_members(members, ranks, Budget(budget, 1)):
        plans = [transfer(bucket, rank) for rank in range(ranks)]
        assert len({(t.gather is None, t.scatter is None, str(t.shares)) for t in plans}) == 1
        buffers = [np.zeros(t.size, dtype=int) for t in plans]
        holder, owner = [t.holder_start for t in plans], [t.owner_start for t in plans]
        for rank, t in enumerate(plans):
            for p in t.pieces:
                if p.direction is not None:
                    buffers[rank][cells(p.direction)] = labels[p.matrix.parameter][rank][
                        cells(p.local)
                    ]
                    sent += p.local.numel
        if plans[0].gather:
            trips = [t.gather for t in plans]
            all_to_all(
                buffers, holder, [t.as_holder for t in trips], owner, [t.as_owner for t in trips]
            )
            for buffer, trip in zip(buffers, trips, strict=True):
                for whole, wire in trip.copies:
                    buffer[cells(whole)] = buffer[cells(wire)]
        for buffer, t in zip(buffers, plans, strict=True):
            for offset, shape in t.batches:
                batch = buffer[offset : offset + prod(shape)].reshape(shape)
                seen += batch.tolist()
                batch *= -1
        if plans[0].scatter:
            trips = [t.scatter for t in plans]
            for buffer, trip in zip(buffers, trips, strict=True):
                for whole, wire in trip.copies:
                    buffer[cells(wire)] = buffer[cells(whole)]
            all_to_all(
                buffers, owner, [t.as_owner for t in trips], holder, [t.as_holder for t in trips]
            )
        elif sizes := plans[0].shares:
            shares = [
                np.split(buffer, np.cumsum(sizes))[rank] for rank, buffer in enumerate(buffers)
            ]
            buffers = [np.concatenate(shares)] * ranks
        for rank, t in enumerate(plans):
            for p in t.pieces:
                results[p.matrix.parameter][rank][cells(p.local)] += buffers[rank][cells(p.update)]

    expected = [
        (1 + 1000 * i + m).tolist() for i, p in enumerate(params) for m in whole_matrices(p[0])
    ]
    assert sorted(seen) == sorted(expected)
    assert sent == sum(prod(entry.shape) for entry, _, _ in params)
    for found, wanted in zip(results, labels, strict=True):
        for rank in range(ranks):
            np.testing.assert_array_equal(found[rank], -wanted[rank])


def trellis(ranks, blocks, width=1536):
    """TRELLIS.2's block matrices, replicated."""
    n, mlp, image = width, width * 16 // 3, width * 2 // 3
    shapes = [(n, n)] * 6 + [(n, image)] * 2 + [(mlp, n), (n, mlp)]
    return [
        Member(
            Entry(None, "w", s, True, s[:1]),
            Holders([flat_fragment(s, False, 0, prod(s))] * ranks),
            HALF,
        )
        for s in shapes * blocks
    ]


@pytest.mark.parametrize("bucket_bytes", [1, 512 << 20, 8 << 30])
def test_buckets_are_balanced_and_bounded_at_eight_ranks(bucket_bytes):
    budget = Budget.of(bucket_bytes, torch.device("cuda"))
    sizes = []
    for blocks in (30, 300):
        buckets = deal_members(trellis(8, blocks), 8, budget)
        loads = [[sum(m.flops for m in owned) for owned in bucket] for bucket in buckets]
        assert sum(map(max, loads)) <= 1.1 * sum(map(sum, loads)) / 8
        sizes.append(max(sum(m.scratch for m in owned) for bucket in buckets for owned in bucket))
    largest = max(m.scratch for owned in buckets[0] for m in owned)
    assert max(sizes) <= max(bucket_bytes, largest)
