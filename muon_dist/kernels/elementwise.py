"""Muon's two elementwise passes in plain torch: the twin of `elementwise_triton`.

    pack:    m ← μ·m + (1 − μ)·g,  then send  g + μ/(1 − μ)·m  (or m, without Nesterov)
    unpack:  w ← (1 − lr·decay)·w − lr·scale·update

What is sent is the Nesterov direction over 1 − μ, a factor that orthogonalization ignores. Both
passes are then cases of torch's fused SGD, which takes many tensors and the skip flag in one call.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muon_dist.geometry import Region
from muon_dist.guard import Verdict
from muon_dist.operands import Operands
from muon_dist.scratch import window
from muon_dist.spans import Editable, Span, carve, cut_gradients, keep, presence


class Lane(NamedTuple):
    """A rectangle of one tensor, and its places in a bucket's buffer."""

    tensor: int
    local: Region
    direction: Region | None  # None: only the momentum is updated
    update: Region


class Passes:
    """Both passes over lanes whose tensors have one device and dtype."""

    def __init__(self, lanes: Sequence[Lane], operands: Operands, buffer: Tensor) -> None:
        first = lanes[0].tensor
        self._stage = operands.workspace("stage", first)(sum(lane.local.numel for lane in lanes))
        self._spans: list[Span] = []
        self._sent: list[Tensor] = []
        self._directions: list[Tensor] = []
        self._updates: list[Tensor] = []
        self._received: list[Tensor] = []
        start = 0
        for region, covered in _cover(lanes):
            index = covered[0].tensor
            self._spans.append(Span.of(index, region, operands.weights[index].shape))
            for lane in covered:
                stride = lane.local.stride if region.dense else region.cols
                offset = start + lane.local.offset - region.offset
                staged = window(self._stage, lane.local._replace(offset=offset, stride=stride))
                self._updates.append(staged)
                self._received.append(window(buffer, lane.update))
                if lane.direction is not None:
                    self._directions.append(staged)
                    self._sent.append(window(buffer, lane.direction))
            start += region.numel
        spare = operands.workspace("spare", first)
        self._staged = carve(self._stage, self._spans)
        self._momenta = Editable(self._spans, operands.exp_avg, None, spare)
        self._weights = Editable(self._spans, operands.weights, operands.compensation, spare)

    def pack(
        self, grads: Sequence[Tensor | None], momentum: float, nesterov: bool, verdict: Verdict
    ) -> None:
        present = presence(self._spans, grads)
        if not (staged := keep(self._staged, present)):
            return
        torch._foreach_copy_(staged, cut_gradients(self._spans, grads))
        if verdict.factor is not None:
            self._stage.mul_(verdict.factor)
        momenta = self._momenta.open(present)
        # The staged gradients are the "parameters" too. The kernel refuses a momentum of 0.
        _sgd(staged, staged, momenta, -momentum / (1 - momentum), max(momentum, 1e-30), 0, verdict)
        if not nesterov:
            torch._foreach_copy_(staged, momenta)
        self._momenta.close(present)
        if self._sent:
            torch._foreach_copy_(self._sent, self._directions)

    def unpack(
        self, grads: Sequence[Tensor | None], lr: Any, scale: float, decay: float, verdict: Verdict
    ) -> None:
        present = presence(self._spans, grads)
        if not (staged := keep(self._staged, present)):
            return
        torch._foreach_copy_(self._updates, self._received)
        _sgd(self._weights.open(present), staged, [], lr * scale, 0, decay / scale, verdict)
        self._weights.close(present)


def _cover(lanes: Sequence[Lane]) -> list[tuple[Region, list[Lane]]]:
    """Merge a tensor's lanes where they leave no gap: each span costs a view of `.grad` a step."""
    runs: list[list[Lane]] = []
    end = 0
    for lane in sorted(lanes, key=lambda lane: (lane.tensor, lane.local.offset)):
        if not runs or lane.tensor != runs[-1][0].tensor or lane.local.offset > end:
            runs.append([])
            end = 0
        runs[-1].append(lane)
        end = max(end, lane.local.end)
    covered = []
    for run in runs:
        end = max(lane.local.end for lane in run)
        start = run[0].local.offset
        if sum(lane.local.numel for lane in run) == end - start:
            covered.append((Region(start, 1, end - start, end - start), run))
        else:
            covered.extend((lane.local, [lane]) for lane in run)
    return covered


def _sgd(
    params: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    lr: Any,
    momentum: float,
    decay: float,
    verdict: Verdict,
) -> None:
    torch._fused_sgd_(
        params,
        grads,
        momenta,
        weight_decay=decay,
        momentum=momentum,
        lr=lr,
        dampening=momentum,
        nesterov=False,
        maximize=False,
        is_first_step=False,
        found_inf=verdict.skip,
    )
