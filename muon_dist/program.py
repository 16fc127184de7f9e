"""A step, prepared once for the tensors in `param_groups`: set-up, then the views to reuse."""

from collections.abc import Callable, MutableMapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from muon_dist import agreement, layouts
from muon_dist.adamw import AdamW
from muon_dist.bucket import BucketJob, Budget, Member, deal_members
from muon_dist.catalog import Group, method_of
from muon_dist.exchange import IN_FLIGHT, Peers, pipeline
from muon_dist.guard import Guard, Verdict, Watched
from muon_dist.layouts import dtensor
from muon_dist.layouts.placed import Placed
from muon_dist.operands import Operands, Step
from muon_dist.plan import transfer
from muon_dist.scratch import Scratch
from muon_dist.state import State, conform


class Program:
    def __init__(
        self,
        locate: Callable[[], list[tuple[int, Placed]]],
        groups: Sequence[Group],
        peers: Peers,
        bucket_bytes: int | None,
        scratch: Scratch,
    ) -> None:
        """Set-up, on all ranks together. `locate` gives each trainable tensor and its group."""
        self.peers, self._scratch = peers, scratch
        self._budget = Budget.of(bucket_bytes, peers.device)
        methods = [method_of(group, peers.device) for group in groups]
        scales = [group["adjust_lr_fn"] for group in groups]
        self.placed: list[Placed] = []
        self._groups: list[int] = []

        def describe() -> tuple[Any, ...]:
            for group, placed in locate():
                layouts.verify(placed)
                self._groups.append(group)
                self.placed.append(placed)
            settings = [(methods[g], scales[g]) for g in self._groups], self._budget
            return (
                agreement.digest(self.placed, settings),
                [fragment for p in self.placed for _, fragment in p.members],
                [dtensor.odd_placements(p.tensor) for p in self.placed],
            )

        digests, fragments, odd = zip(*agreement.together(peers, describe), strict=True)
        holders = iter(agreement.holders_of(self.placed, digests, fragments))
        by_tensor = [
            [Member(entry, next(holders), methods[g], scales[g], i, g) for entry, _ in p.members]
            for i, (g, p) in enumerate(zip(self._groups, self.placed, strict=True))
        ]
        self.members = [member for members in by_tensor for member in members]
        self._tensors = [p.tensor for p in self.placed]
        self._shapes = [tensor.shape for tensor in self._tensors]
        self._dtensors = [
            (i, next(filter(None, by_rank), None))
            for i, by_rank in enumerate(zip(*odd, strict=True))
            if dtensor.is_dtensor(self._tensors[i])
        ]
        self._sharded = [tensor for tensor in self._tensors if dtensor.is_dtensor(tensor)]
        self._plain = [tensor for tensor in self._tensors if not dtensor.is_dtensor(tensor)]
        self._outside = [i for i, p in enumerate(self.placed) if p.stateless]

        replicas = [{tuple(r) for m in ms for r in m.holders.shards} for ms in by_tensor]
        agreement.check_replicas(
            self.placed, [sorted(r) for r in replicas], self.gradients(), peers
        )
        self.guard = Guard(list(map(self._watched, self.placed, replicas)), peers)
        self.buckets = deal_members(self.members, peers.size, self._budget)
        self._transfers = [transfer(bucket, peers.rank) for bucket in self.buckets]
        self._addresses: list[int] | None = None
        self._state_tensors: list[Tensor] = []
        peers.connect()

    def _watched(self, placed: Placed, replicas: set[tuple[int, ...]]) -> Watched:
        copies = next((len(ranks) for ranks in replicas if self.peers.rank in ranks), 0)
        name, holding = placed.members[0][0].name, len({r for ranks in replicas for r in ranks})
        return Watched(name, 1 / copies if copies else 0.0, holding, placed.has_adamw)

    def gradients(self) -> list[Tensor | None]:
        """Local gradients, one for each tensor."""
        grads = [tensor.grad for tensor in self._tensors]
        for i, usual in self._dtensors:
            grads[i] = dtensor.local_gradient(self._tensors[i], usual)
        for i in self._outside:
            grads[i] = None
        return grads

    def _current_addresses(self, states: MutableMapping[Tensor, State]) -> list[int]:
        """Changes if anything has moved: `model.to`, a loaded checkpoint, an engine's offload."""
        sharded = map(dtensor.LOCAL, self._sharded)
        return [
            *map(Tensor.data_ptr, chain(self._plain, sharded, self._state_tensors)),
            *map(id, chain.from_iterable(map(dict.values, states.values()))),
        ]

    def _bind(self, states: MutableMapping[Tensor, State]) -> None:
        """Make every view that a step uses. This is local, so ranks need not do it together."""
        for placed, shape in zip(self.placed, self._shapes, strict=True):
            if placed.tensor.shape != shape:
                raise ValueError(
                    f"{placed.members[0][0].name} has changed its shape from {tuple(shape)} to "
                    f"{tuple(placed.tensor.shape)}: build a new optimizer"
                )
            if not placed.stateless:
                conform(states[placed.tensor], placed)
        own = [states.get(tensor, {}) for tensor in self._tensors]
        self._held = [list(state.values()) for state in states.values()]  # so that no id is reused
        columns: list[list[Any]] = [
            [dtensor.local(state[key]) if key in state else None for state in own]
            for key in ("exp_avg", "exp_avg_sq", "step", "compensation")
        ]
        self._state_tensors = [value for column in columns for value in column if value is not None]
        weights = [dtensor.local(tensor).detach() for tensor in self._tensors]
        operands = Operands(weights, columns[0], columns[1], columns[2], columns[3], self._scratch)
        self._devices = {weight.device for weight in weights}
        # With nothing to exchange, buckets follow each other through one buffer.
        self._overlap = any(t.communicates for t in self._transfers)
        slots, limit = IN_FLIGHT if self._overlap else 1, self._budget.stage
        self._jobs = [
            BucketJob(t, index % slots, self.members, operands, self.peers, limit)
            for index, t in enumerate(self._transfers)
        ]
        self._adamw = AdamW(self.placed, self._groups, operands, limit)
        self._addresses = self._current_addresses(states)

    def update(
        self,
        grads: Sequence[Tensor | None],
        groups: Sequence[Group],
        states: MutableMapping[Tensor, State],
        verdict: Verdict,
    ) -> None:
        """Steps 1 to 5."""
        if self._current_addresses(states) != self._addresses:
            self._bind(states)
        step = Step(grads, groups, {device: verdict.to(device) for device in self._devices})
        with torch.autocast(self.peers.device.type, enabled=False):
            if self._overlap:
                pipeline(self._jobs, self._adamw, step)
                return
            for job in self._jobs:
                job.pack(step)
                job.compute()
                job.unpack(step)
            self._adamw(step)
