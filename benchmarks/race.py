"""Runs a case. Each contender has ranks of its own, so none can disturb, hang or end another."""

import math
import multiprocessing
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, link, rank
from benchmarks.cases import Case
from muon_dist.polar import Method

TURN = 0.2  # seconds that a contender keeps stepping before the next has its turn
ENOUGH = 5  # seconds on the clock after which a slow contender sits out, once it has three steps
GPU_BYTES = 22  # for an element: weight, gradient, momentum and the hungriest peer's scratch
Row = dict[str, Any]


class Team:
    """A contender's ranks. After a failure it keeps the reason and ignores further commands."""

    def __init__(self, case: Case, name: str, seconds: float, log: Path, spaces: list[str]) -> None:
        self.name, self.seconds = name, seconds
        self.row: Row = {}
        self.times: list[list[float]] = [[] for _ in range(case.ranks)]
        self._folder = tempfile.TemporaryDirectory()
        # A fork spares each rank the imports, but CUDA does not survive one.
        context: Any = multiprocessing.get_context("fork" if case.device == "cpu" else "spawn")
        self._pipes, self._processes = [], []
        for index in range(case.ranks):
            ours, theirs = context.Pipe()
            arguments = theirs, log, case, name, index, f"{self._folder.name}/store", spaces
            self._processes.append(context.Process(target=rank.serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def send(self, *command: Any) -> None:
        self._sent = time.monotonic()
        try:
            for pipe in self._pipes:
                pipe.send(command)
        except OSError:
            self._fail("a rank died")

    def receive(self) -> list[Any]:
        """Each rank's answer, or none if the team has failed."""
        answers: dict[Any, Any] = {}
        deadline = self._sent + self.seconds
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            ready: list[Any] = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                return self._fail("it ran out of time")
            try:
                reason, answers[ready[0]] = ready[0].recv()
            except (EOFError, OSError):
                reason = "a rank died"
            if reason:
                return self._fail(reason)
        # A team that answered in time may have waited for a slower one to be heard first.
        self.seconds = max(deadline - time.monotonic(), min(self.seconds, 10))
        return [answers[pipe] for pipe in self._pipes]

    def ask(self, *command: Any) -> list[Any]:
        self.send(*command)
        return self.receive()

    def record(self, answers: list[Row]) -> None:
        """Keep each figure of the slowest or busiest rank, and the means of work and traffic."""
        for key in answers[0] if answers else ():
            values = [answer[key] for answer in answers]
            self.row[key] = max(values)
            if key in ("flops", "halved_flops", "sent"):
                self.row[f"mean_{key}"] = statistics.mean(values)

    def take_turn(self) -> None:
        done = max(map(sum, self.times))
        if done > ENOUGH and len(self.times[0]) >= 3:
            return
        count = math.ceil(TURN * len(self.times[0]) / done) if done else 1
        for times, more in zip(self.times, self.ask("steps", min(count, 100)), strict=False):
            times.extend(more)

    def _fail(self, reason: str) -> list[Any]:
        self.row["failed"] = reason
        self.close()
        return []

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._pipes, self._processes = [], []
        self._folder.cleanup()


def _heats(case: Case, names: list[str]) -> list[list[str]]:
    """Timed contenders take turns within one heat, or in as few as a GPU's memory allows."""
    size = len(names) if case.rounds else 1
    if case.device == "cuda":
        held = case.elements / (case.ranks if case.layout in ("fsdp1", "fsdp2") else 1)
        size = min(size, int(torch.cuda.get_device_properties(0).total_memory / held / GPU_BYTES))
    size = max(1, size)
    return [names[start : start + size] for start in range(0, len(names), size)]


def _run_heat(case: Case, teams: list[Team]) -> None:
    if case.device == "cuda":  # compiling takes minutes of the host's time, so it goes side by side
        for team in teams:
            team.send("start")
    else:
        for team in teams:  # wait until all are idle
            team.ask("steps", 0)
    for team in teams:
        team.record(team.receive() if case.device == "cuda" else team.ask("start"))
    for _ in range(case.rounds):
        for team in teams:
            team.take_turn()
    for team in teams:
        team.record(team.ask("inspect"))
        counted = team.ask("count")
        team.record(counted)
        team.record(team.ask("save"))  # last, since the step after it may not be a steady one
        # On a CPU, counting is what proves that the time was taken in float32.
        if team.times[0] and (counted or (case.device == "cuda" and "scratch" in team.row)):
            team.row["step"] = max(map(statistics.median, team.times))
            team.row["steps"] = max(team.times, key=statistics.median)
        team.close()


def _obstacle(name: str, case: Case) -> str | None:
    if case.layout not in contenders.CONTENDERS[name].layouts:
        return f"does not support {case.layout}"
    if case.device == "cpu":
        try:
            contenders.load(name, case)
        except Exception as error:
            return rank.reason_of(error)
    return None


def _complete(case: Case, rows: dict[str, Row]) -> None:
    """Add the figures that depend on more than one row, or on our own account of FLOPs."""
    method = Method.of(None, None, case.dtype, torch.device(case.device))
    flops = sum(method.flops(*shape) for block in case.shapes for shape in block)
    engine = rows.get(contenders.ENGINE, {}).copy()
    for name, row in rows.items():
        if "calls" not in row:
            continue
        if name.startswith(contenders.OURS):  # its blocks and kernels hide which are symmetric
            row["mean_halved_flops"] = flops / case.ranks
        del row["halved_flops"]
        if name != contenders.ENGINE:
            for key in ("sent", "mean_sent"):
                row[key] -= engine.get(key, 0)


def run(case: Case, log: Path) -> dict[str, Row]:
    """A row of figures for each contender, with the reason if it was `skipped` or has `failed`."""
    rows: dict[str, Row] = {name: {} for name in contenders.entrants(case)}
    for name, row in rows.items():
        if reason := _obstacle(name, case):
            row["skipped"] = reason
    heats = _heats(case, [name for name, row in rows.items() if not row])
    deadline = time.monotonic() + case.seconds
    with ExitStack() as outer:
        spaces = outer.enter_context(link.limited(case.link)) if case.link else []
        for index, heat in enumerate(heats):
            seconds = case.seconds
            if case.device == "cuda":
                seconds = (deadline - time.monotonic()) / (len(heats) - index)
            with ExitStack() as stack:
                teams = [
                    stack.enter_context(closing(Team(case, name, seconds, log, spaces)))
                    for name in heat
                ]
                _run_heat(case, teams)
            rows.update({team.name: {**team.row, "heat": index} for team in teams})
    _complete(case, rows)
    return rows
