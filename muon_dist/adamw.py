"""AdamW for the parameters that are no hidden matrices, through torch's fused kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod

import torch

from muon_dist.geometry import Region, fragment_numel
from muon_dist.layouts.placed import Placed
from muon_dist.operands import Operands, Step, learning_rate
from muon_dist.spans import Editable, Span, bounded, carve, cut_gradients, keep, presence


class AdamW:
    def __init__(
        self, placed: Sequence[Placed], groups: Sequence[int], operands: Operands, limit: int
    ) -> None:
        """`groups[i]` is tensor i's group; copies are made `limit` elements at a time."""
        self._counters = defaultdict(list)
        alike: dict[tuple[int, object], list[Span]] = defaultdict(list)
        for index, p in enumerate(placed):
            if operands.step[index] is not None:
                self._counters[operands.weights[index].device].append((index, operands.step[index]))
            spans = _spans(index, p, operands.weights[index].shape, limit)
            alike[groups[index], operands.kind(index)].extend(spans)
        self._runs = [
            _Run(run, group, operands)
            for (group, _), spans in alike.items()
            for run in bounded(spans, (span.region.numel for span in spans), limit)
        ]

    def __call__(self, step: Step) -> None:
        for device, counters in self._counters.items():
            if due := [counter for index, counter in counters if step.grads[index] is not None]:
                torch._foreach_add_(due, [1 - step.verdicts[device].skip] * len(due))
        for run in self._runs:
            run(step)


def _spans(index: int, placed: Placed, shape: Sequence[int], limit: int) -> Iterator[Span]:
    """AdamW's elements of a tensor, cut between rows so that a large table needs no large copy."""
    ranges: list[list[int]] = []
    for entry, fragment in placed.members:
        if fragment and not entry.use_muon:
            start, count = fragment[0].offset, fragment_numel(fragment)
            if ranges and ranges[-1][1] == start:
                ranges[-1][1] += count
            else:
                ranges.append([start, start + count])
    for start, stop in ranges:
        size = max(1, limit // prod(shape[1:])) * prod(shape[1:])
        for offset in range(start, stop, size):
            count = min(size, stop - offset)
            yield Span.of(index, Region(offset, 1, count, count), shape)


class _Run:
    """Spans of one group that take one fused call."""

    def __init__(self, spans: list[Span], group: int, operands: Operands) -> None:
        first = spans[0].tensor
        self._spans, self._group, self._device = spans, group, operands.weights[first].device
        self._dtype = operands.exp_avg[first].dtype
        spare = operands.workspace("spare", first)
        self._weights = Editable(spans, operands.weights, operands.compensation, spare)
        self._exp_avg = [span.cut(operands.exp_avg[span.tensor]) for span in spans]
        self._exp_avg_sq = [span.cut(operands.exp_avg_sq[span.tensor]) for span in spans]
        self._steps = [operands.step[span.tensor] for span in spans]
        self._stage = operands.workspace("stage", first)(sum(s.region.numel for s in spans))
        self._staged = carve(self._stage, spans)

    def __call__(self, step: Step) -> None:
        grads, present = cut_gradients(self._spans, step.grads), presence(self._spans, step.grads)
        if not grads:
            return
        group, verdict = step.groups[self._group], step.verdicts[self._device]
        usable = all(grad.dtype == self._dtype and grad.is_contiguous() for grad in grads)
        if verdict.factor is not None or not usable:
            # The kernel's own grad_scale would overwrite .grad.
            staged = keep(self._staged, present)
            torch._foreach_copy_(staged, grads)
            grads = staged
            if verdict.factor is not None:
                self._stage.mul_(verdict.factor)
        torch._fused_adamw_(
            self._weights.open(present),
            grads,
            keep(self._exp_avg, present),
            keep(self._exp_avg_sq, present),
            [],
            keep(self._steps, present),
            lr=learning_rate(group, self._device),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=float(group["weight_decay"]),
            eps=float(group["eps"]),
            amsgrad=False,
            maximize=False,
            found_inf=verdict.skip,
        )
        self._weights.close(present)
