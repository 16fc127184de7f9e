"""Step 0: one pass over the gradients and one small sum over the ranks decide on the step.

The verdict stays on the device, where it gates every write. The host reads it a step later, when
that costs no wait; on a CPU it reads it at once.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muon_dist.exchange import Peers

logger = logging.getLogger("muon_dist")

# The summed vector: these four, then for each tensor the number of ranks that have its gradient.
SQUARES, ADAMW_SQUARES, OVERFLOW, CHANGED, HEADER = range(5)
MAX_NORM = 1e35  # finite, but the Nesterov direction would overflow float32
MAX_ADAMW_NORM = 1e19  # finite, but its square would leave an inf in exp_avg_sq for good
CHUNK = 1 << 18  # a CPU sums a float32 norm in order, which loses 5e-4 on 12M elements
SMALL = 1 << 10  # up to this size, a CPU copies a gradient faster than it starts a norm


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small tensor on the device, without making the host wait for it."""
    host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


class Verdict(NamedTuple):
    skip: Tensor  # float32, exactly 0 or 1, as torch's fused optimizers want it
    factor: Tensor | None  # for the gradient: clipping and the loss scale

    def to(self, device: torch.device) -> "Verdict":
        if device == self.skip.device:
            return self
        return Verdict(
            self.skip.to(device), None if self.factor is None else self.factor.to(device)
        )


class Watched(NamedTuple):
    """What the guard knows of one tensor."""

    name: str
    weight: float  # 1 over its replicas, so that each element counts once; 0 if nothing is here
    ranks: int  # that hold some of it
    adamw: bool


class Guard:
    def __init__(self, watched: Sequence[Watched], peers: Peers) -> None:
        self._watched, self._peers, self._device = watched, peers, peers.device
        self._expected = self._upload([w.ranks for w in watched])
        self._pattern: list[torch.dtype | None] | None = None
        self._unread: tuple[Tensor, torch.cuda.Event | None] | None = None
        self.norm = torch.zeros((), device=self._device)
        self.skipped = torch.zeros((), dtype=torch.bool, device=self._device)

    def _upload(self, values: Sequence[object]) -> Tensor:
        return upload(values, torch.float64, self._device)

    def announce_change(self) -> Tensor | None:
        """Take part in the sum for a rank whose parameters have changed; None if all ranks' have.

        Otherwise the others are already in their step, and this rank must see it through.
        """
        totals = self._upload([0.0] * CHANGED + [1.0] + [0.0] * len(self._watched))
        self._peers.sum(totals)
        return None if totals[CHANGED] == self._peers.size else totals

    def measure(
        self, grads: Sequence[Tensor | None], scale: Tensor | None, found_inf: Tensor | None
    ) -> Tensor:
        """The summed vector. `scale` and `found_inf` are a GradScaler's."""
        pattern = [None if grad is None else grad.dtype for grad in grads]
        if pattern != self._pattern:
            self._prepare(grads)
            self._pattern = pattern
        totals = self._presence.clone()
        for runs, weights in self._lists:
            listed = [chunk for run in runs for chunk in _chunks(grads, run)]
            totals[:OVERFLOW].add_((weights * _norms(listed).to(self._device).square()).sum(1))
        if scale is not None:
            totals[:OVERFLOW] /= scale.to(self._device, torch.float64).square()
        if found_inf is not None:
            totals[OVERFLOW] += torch.as_tensor(found_inf).to(self._device).sum()
        self._peers.sum(totals)
        return totals

    def _prepare(self, grads: Sequence[Tensor | None]) -> None:
        """Sort the gradients into lists that one multi-tensor call can take."""
        lists: dict[object, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
        present = [0.0] * (HEADER + len(grads))
        for i, (grad, watched) in enumerate(zip(grads, self._watched, strict=True)):
            if grad is not None and watched.weight:
                if grad.is_sparse:
                    raise ValueError(f"{watched.name} has a sparse gradient: use sparse=False")
                joins = grad.is_cpu and grad.ndim and 0 < grad.numel() <= SMALL
                kind = (grad.shape, watched.weight, watched.adamw) if joins else i
                lists[grad.device, grad.dtype][kind].append(i)
                present[HEADER + i] = 1.0
        self._presence, self._lists = self._upload(present), []
        for alike in lists.values():
            most = CHUNK // SMALL
            runs = [
                same[i : i + most] for same in alike.values() for i in range(0, len(same), most)
            ]
            parts = [self._watched[run[0]] for run in runs for _ in _chunks(grads, run)]
            rows = [[w.weight for w in parts], [w.weight * w.adamw for w in parts]]
            self._lists.append((runs, self._upload(rows)))

    def judge(
        self, totals: Tensor, max_norm: float | None, scale: Tensor | None, resting: Tensor | bool
    ) -> Verdict:
        """`resting` says that a gradient of zeros is to change nothing, not even a step count."""
        norm, adamw_norm = norms = totals[:OVERFLOW].sqrt()
        factor = None
        if max_norm is not None:
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            clipped, adamw_norm = norms * factor
        else:
            clipped = norm
        if scale is not None:
            unscale = scale.to(self._device, torch.float64).reciprocal().reshape(())
            factor = unscale if factor is None else factor * unscale
        usable = (clipped < MAX_NORM) & (adamw_norm < MAX_ADAMW_NORM)  # false for NaN
        counts = totals[HEADER:]
        split = (counts * (self._expected - counts)).any()
        self.skipped = ~usable | split | totals[OVERFLOW:HEADER].any()
        self.norm = norm.float()
        skip = self.skipped if resting is False else self.skipped | ((norm == 0) & resting)
        self._send_to_host(torch.cat([totals, self.skipped[None]]))
        return Verdict(skip.float(), None if factor is None else factor.float())

    def _send_to_host(self, report: Tensor) -> None:
        if not report.is_cuda:
            self._unread = report, None
            return
        host, arrived = report.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(self._device))
        self._unread = host, arrived

    def report(self, *, wait: bool) -> None:
        """Log the last step if it was skipped, or raise, on every rank, if the ranks disagreed."""
        if self._unread is None or (self._unread[1] is not None and not wait):
            return
        (host, arrived), self._unread = self._unread, None
        if arrived is not None:
            arrived.synchronize()
        *totals, skipped = host.tolist()
        if not skipped:
            return
        if totals[CHANGED]:
            raise RuntimeError(
                f"only {totals[CHANGED]:.0f} of {self._peers.size} ranks changed their trainable "
                "parameters or Muon settings; that step was left out"
            )
        for watched, count in zip(self._watched, totals[HEADER:], strict=True):
            if count not in (0, watched.ranks):
                raise RuntimeError(
                    f"{watched.name} had a gradient on {count:.0f} of its {watched.ranks} ranks; "
                    "that step was left out. Every rank must use the same parameters, or the "
                    "engine must fill in the rest (find_unused_parameters=True under DDP)"
                )
        if self._peers.rank == 0:
            logger.warning(
                "Muon skipped a step: the gradient is not finite, or too large for float32 "
                "(norm %g). No weight or state has changed.",
                totals[SQUARES] ** 0.5,
            )


def _chunks(grads: Sequence[Any], run: list[int]) -> Sequence[Tensor]:
    """Several small gradients of one shape joined, or a large one split."""
    grad = grads[run[0]] if len(run) == 1 else torch.cat([grads[i] for i in run])
    if grad.numel() <= CHUNK or not grad.is_cpu:
        return (grad,)
    return grad.split(max(1, CHUNK * len(grad) // grad.numel()))


def _norms(grads: list[Tensor]) -> Tensor:
    """Float64 norms. A CPU tries float32 first, as float64 costs it a copy."""
    if grads[0].is_cpu and grads[0].dtype != torch.float64:
        norms = torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32))
        if 1e-15 < norms.max().item() < 1e18:
            return norms.double()
    return torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float64))
