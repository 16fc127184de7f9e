"""Set-up's exchange: the ranks learn each other's fragments, and fail together or not at all."""

import hashlib
from collections.abc import Callable, Sequence
from math import isfinite, prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from muon_dist.exchange import Peers
from muon_dist.geometry import Fragment, fragment_numel
from muon_dist.layouts.dtensor import local
from muon_dist.layouts.placed import Placed
from muon_dist.plan import Holders

T = TypeVar("T")

# Replicas' weights are copies. Their gradients may each be computed apart, as under TP, and then
# differ by rounding; gradients of different batches differ by about their own size.
WEIGHT_TOLERANCE, GRADIENT_TOLERANCE = 1e-6, 2e-2
OWN_GROUP = (
    "If ranks are meant to hold different parameters, as pipeline stages and experts do, pass "
    'process_group= with the ranks that share these ones, or process_group="local"'
)


def together(peers: Peers, attempt: Callable[[], T]) -> list[T]:
    """Every rank's result; if any rank fails, all raise its error instead of waiting for it."""
    result = failure = None
    try:
        result = attempt()
    except Exception as error:
        failure = error
    outcomes: list[Any] = peers.share((result, failure and (str(failure) or repr(failure))))
    if failure is not None:
        raise failure
    for rank, (_, message) in enumerate(outcomes):
        if message:
            raise ValueError(f"{message} (on rank {rank})")
    return [result for result, _ in outcomes]


def digest(placed: Sequence[Placed], settings: object) -> tuple[str, str]:
    """What the ranks must agree on, as a hash and in words."""
    entries = [entry for p in placed for entry, _ in p.members]
    facts = [(e.name, e.shape, e.split, e.stacked, e.transposed) for e in entries], settings
    words = f"{len(entries)} trainable parameters of {sum(prod(e.shape) for e in entries)} elements"
    return hashlib.sha256(repr(facts).encode()).hexdigest(), words


def holders_of(
    placed: Sequence[Placed],
    digests: Sequence[tuple[str, str]],
    fragments: Sequence[Sequence[Fragment]],
) -> list[Holders]:
    """Each member's fragments over the ranks, from `fragments[rank][member]`."""
    for rank, (hashed, words) in enumerate(digests):
        if hashed != digests[0][0]:
            raise ValueError(
                f"rank 0 has {digests[0][1]} and rank {rank} has {words}, and their names, shapes "
                f"or Muon settings differ. {OWN_GROUP}"
            )
    holders = [Holders(by_rank) for by_rank in zip(*fragments, strict=True)]
    for (entry, _), held in zip((m for p in placed for m in p.members), holders, strict=True):
        found = sum(fragment_numel(held.fragments[ranks[0]]) for ranks in held.shards)
        if found != prod(entry.shape):
            raise ValueError(
                f"the ranks of process_group hold {found} elements of {entry.name}, which has "
                f"{prod(entry.shape)}: the group must include every rank that shares it"
            )
    return holders


def check_replicas(
    placed: Sequence[Placed],
    replicas: Sequence[Sequence[Sequence[int]]],
    grads: Sequence[Tensor | None],
    peers: Peers,
) -> None:
    """Refuse "replicas" that differ; `replicas[i]` lists the sets of ranks that share tensor i."""
    shared = [i for i, sets in enumerate(replicas) if any(len(ranks) > 1 for ranks in sets)]
    if not shared:
        return
    prints = together(
        peers,
        lambda: [(_fingerprint(local(placed[i].tensor)), _fingerprint(grads[i])) for i in shared],
    )
    checks = [
        ("weights", WEIGHT_TOLERANCE, "Wrap the model in DDP, which broadcasts them"),
        ("gradients", GRADIENT_TOLERANCE, "Average them before step(), as DDP does"),
    ]
    for kind, (what, tolerance, fix) in enumerate(checks):
        for column, i in enumerate(shared):
            for first, rank in ((ranks[0], r) for ranks in replicas[i] for r in ranks[1:]):
                if _differ(prints[first][column][kind], prints[rank][column][kind], tolerance):
                    raise ValueError(
                        f"ranks {first} and {rank} should hold the same "
                        f"{placed[i].members[0][0].name}, but their {what} differ. {fix}. "
                        f"{OWN_GROUP}"
                    )


def _fingerprint(tensor: Tensor | None) -> list[float] | None:
    """The norm and three sums, which also tell a permutation or a change of sign."""
    if tensor is None or tensor.is_sparse:
        return None
    flat = tensor.detach().reshape(-1)
    sums = [part.sum(dtype=torch.float64) for part in (flat, flat[::3], flat[: len(flat) // 2])]
    return torch.stack([torch.linalg.vector_norm(flat, dtype=torch.float64), *sums]).tolist()


def _differ(a: list[float] | None, b: list[float] | None, tolerance: float) -> bool:
    if a is None or b is None or not isfinite(a[0] + b[0]):
        return False  # the guard deals with those
    return any(abs(x - y) > tolerance * max(a[0], b[0]) for x, y in zip(a, b, strict=True))
