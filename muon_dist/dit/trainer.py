"""The state of a run, and one step of it."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muon_dist.dit.checkpoint import Checkpoint
from muon_dist.dit.config import Config
from muon_dist.dit.data import Source, Spec
from muon_dist.dit.engine import Engine, FSDP2Engine, Reader, micro_batches
from muon_dist.dit.errors import InputError
from muon_dist.dit.flow import Net, Problem, pose, total_loss
from muon_dist.dit.job import Job
from muon_dist.dit.log import Row
from muon_dist.dit.model import DiT, initial_weight, meta_model
from muon_dist.dit.weights import describe

MAX_SKIPPED_IN_A_ROW = 50


class Diverged(InputError):
    """Every recent gradient was non-finite, so going on would only burn time."""


def learning_rate(config: Config, step: int) -> float:
    """The rate of the step that follows `step` finished ones: rising, flat, then falling."""
    settings = config.optimizer
    rising = (step + 1) / max(1, settings.warmup_steps)
    falling = (config.steps - step) / max(1, settings.decay_fraction * config.steps)
    return settings.lr * min(1, rising, falling)


def load_step(config: Config, source: Source, job: Job, step: int) -> list[Problem]:
    """This rank's micro-batches, a pure function of the seed and the step.

    Ranks must make equal numbers of passes, so places past the batch's end repeat examples with
    a weight of zero. The weights make the mean over ranks the mean over the batch.
    """
    count, size = micro_batches(config, job.size)
    problems, total = [], config.batch_size
    for places in torch.arange(job.size * count * size).view(job.size, count, size)[job.rank]:
        indices = (step * total + places % total).tolist()
        batch = source.batch("train", indices, config.seed)
        problem = pose(config.flow, batch, indices, config.seed)
        problems.append(replace(problem, weight=(places < total) * (job.size / total)))
    return problems


@dataclass(frozen=True)
class _Pending:
    """A step whose figures may still be on the GPU."""

    row: Row
    figures: Tensor  # this rank's loss and tokens, the gradient's norm, the steps skipped
    marks: list[Any]  # the times of the step's start, of its optimizer's, and of its end


class Trainer:
    def __init__(self, config: Config, spec: Spec, job: Job, saved: Checkpoint | None) -> None:
        self.config, self.spec, self.job = config, spec, job
        weights: Reader = partial(initial_weight, config.seed)
        if saved:
            weights = partial(_prefixed, saved, "model")
        self.engine = engine = _engine_class(config, job)(config, spec, job, weights)
        self.ema = {name: engine.shard(name).clone() for name in engine.shapes}
        self.pending: list[_Pending] = []
        self.step, self.seconds, self.skipped, self.last_good = 0, 0.0, 0, 0
        if saved:
            self._restore(saved)
        self.skipped_before = self.skipped - int(engine.skipped())

    def advance(self, upcoming: Future[list[Problem]]) -> None:
        """One step. Nothing here makes the host wait for the GPU."""
        config, engine, device = self.config, self.engine, self.job.device
        marks, asked = [_mark(device)], time.perf_counter()
        problems = [problem.to(device) for problem in upcoming.result()]
        waited = time.perf_counter() - asked
        loss = tokens = torch.zeros((), device=device)
        for p in problems:
            loss = loss + engine.backward(partial(self._loss, p), last=p is problems[-1])
            lengths = p.tokens.shape[1] if p.mask is None else p.mask.sum(dim=1)
            tokens = tokens + (lengths * (p.weight > 0)).sum()
        marks.append(_mark(device))
        lr = learning_rate(config, self.step)
        norm = engine.step(lr)
        marks.append(_mark(device))
        self.step += 1
        decay = min(config.optimizer.ema, self.step / (self.step + 9))  # forgets the start sooner
        shards = [engine.shard(name) for name in self.ema]
        torch._foreach_lerp_(list(self.ema.values()), shards, 1 - decay)
        marks.append(_mark(device))
        figures = [loss, tokens, norm, engine.skipped()]
        stacked = torch.stack([x.to(device, torch.float64).reshape(()) for x in figures])
        row = {"step": self.step, "lr": lr, "data_ms": 1e3 * waited}
        self.pending.append(_Pending(row, stacked, marks))

    def collect(self) -> list[Row]:
        """The figures of the steps since the last call: one collective, and one wait."""
        table = torch.stack([step.figures for step in self.pending])
        if self.job.rank:
            table[:, 2:] = 0  # every rank has the same
        dist.all_reduce(table)
        rows = []
        for step, (loss, tokens, norm, skipped) in zip(self.pending, table.tolist(), strict=True):
            start, updating, updated, end = step.marks
            self.seconds += _seconds(start, end)
            if self.skipped == self.skipped_before + int(skipped):
                self.last_good = int(step.row["step"])
            self.skipped = self.skipped_before + int(skipped)
            figures = {
                "loss": loss / self.job.size,
                "grad_norm": norm,
                "tokens_per_s": tokens / _seconds(start, end),
                "optimizer_ms": 1e3 * _seconds(updating, updated),
                "skipped_steps": self.skipped,
                "seconds": self.seconds,
            }
            rows.append(step.row | figures)
        self.pending.clear()
        return rows

    def check_progress(self) -> None:
        if self.step - self.last_good >= MAX_SKIPPED_IN_A_ROW:
            raise Diverged(
                f"the gradient has been non-finite at every step since {self.last_good}: "
                "lower optimizer.lr, or look for NaN in the data"
            )

    def averaged(self) -> DiT:
        """A whole, unwrapped copy of the averaged model, which runs with no collectives."""
        model = meta_model(self.config, self.spec)
        weights = {name: self.engine.join(name, shard) for name, shard in self.ema.items()}
        model.load_state_dict(weights, assign=True)
        return model.requires_grad_(False)

    def state(self) -> dict[str, Any]:
        """The step is also the schedule's position, the data's and the random state."""
        counts = self.job.gather(max(map(float, self.engine.counters()), default=0.0))
        return {
            "step": self.step,
            "seconds": self.job.gather(self.seconds)[0],
            "skipped": self.skipped,
            "adamw_steps": max(counts),
            "description": describe(self.config, self.spec),
        }

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        engine = self.engine
        for name, shard in self.ema.items():
            yield f"model/{name}", engine.join(name, engine.shard(name))
            yield f"ema/{name}", engine.join(name, shard)
        for name, key in engine.moments():
            yield f"{key}/{name}", engine.get_moment(name, key)

    def _restore(self, saved: Checkpoint) -> None:
        engine, state = self.engine, saved.state
        self.step, self.seconds, self.skipped = state["step"], state["seconds"], state["skipped"]
        self.last_good = self.step
        for name, shard in self.ema.items():
            shard.copy_(engine.cut(name, _prefixed(saved, "ema", name, engine.shapes[name])))
        engine.make_state()
        for name, key in engine.moments():
            engine.set_moment(name, key, _prefixed(saved, key, name, engine.shapes[name]))
        for counter in engine.counters():
            counter.fill_(state["adamw_steps"])

    def _loss(self, problem: Problem, net: Net) -> Tensor:
        return total_loss(net, self.config.flow, problem)


def _prefixed(saved: Checkpoint, prefix: str, name: str, shape: Sequence[int]) -> Tensor:
    return saved.read(f"{prefix}/{name}", shape)


def _engine_class(config: Config, job: Job) -> type[Engine]:
    if config.engine != "deepspeed":
        return FSDP2Engine if config.engine == "fsdp2" else Engine
    os.environ.setdefault("DS_ACCELERATOR", job.device.type)  # read when DeepSpeed is imported
    from muon_dist.dit.zero import ZeroEngine

    return ZeroEngine


def _mark(device: torch.device) -> Any:
    """The time at which the device gets here."""
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1e3
