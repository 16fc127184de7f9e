"""The ranks of one job: starting them, agreeing among them, and stopping them."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from muon_dist.dit.config import Config
from muon_dist.dit.errors import InputError

T = TypeVar("T")


class Stopped(Exception):
    """A signal ended the run early, after a checkpoint."""


@dataclass(frozen=True)
class Job:
    """This rank's view. Its collectives run on the CPU, so that they never wait for a GPU."""

    rank: int
    size: int
    device: torch.device
    control: dist.ProcessGroup
    signalled: threading.Event = field(default_factory=threading.Event)

    def gather(self, value: T, everywhere: bool = True) -> list[T]:
        """Every rank's value, on all ranks or on rank 0 alone."""
        values: list[Any] = [None] * self.size if everywhere or self.rank == 0 else []
        if everywhere:
            dist.all_gather_object(values, value, group=self.control)
        else:
            dist.gather_object(value, values or None, dst=0, group=self.control)
        return values

    def each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. One rank's bad file or full disk is raised on all of them."""
        outcome: Any
        try:
            outcome = action()
        except (InputError, OSError) as error:
            outcome = InputError(str(error))
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, InputError):
                raise outcome
        return outcomes

    def first(self, action: Callable[[], T]) -> T:
        """Rank 0 acts, and every rank gets its result or its error."""
        results: list[Any] = self.each(action if self.rank == 0 else lambda: None)
        return results[0]

    def poll_signal(self) -> Callable[[], bool]:
        """Ask whether any rank was told to stop. The answer arrives while a step runs."""
        flag = torch.tensor(int(self.signalled.is_set()))
        work = dist.all_reduce(flag, group=self.control, async_op=True)
        return lambda: work.wait() and bool(flag)

    def say(self, message: str) -> None:
        if self.rank == 0:
            print(message, flush=True)


def launch(command: Callable[[Config, Job], object], config: Config) -> int:
    """Run `command` on this rank, under a launcher or alone, and return the exit status."""
    owned = not dist.is_initialized()
    try:
        command(config, join(config))
        status = 0
    except Stopped as stop:
        print(f"muon-dist: {stop}", file=sys.stderr)
        status = 128 + signal.SIGTERM
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise InputError(
            f"lost contact with another rank: it died, or stalled for more than timeout_s = "
            f"{config.timeout_s} s. The same command resumes the run. ({error})"
        ) from error
    if owned:
        dist.destroy_process_group()  # not after an error, when it could wait for a dead rank
    return status


def join(config: Config) -> Job:
    """Join the launcher's process group, or form a group of one so that no code has two cases."""
    device, timeout = pick_device(config.device), timedelta(seconds=config.timeout_s)
    if not dist.is_initialized():
        store: dist.Store
        store, rank, size = dist.HashStore(), 0, 1
        if "RANK" in os.environ:
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            store = _fresh_namespace(store, rank, size, config.timeout_s)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    control = dist.new_group(backend="gloo", timeout=timeout)
    return Job(dist.get_rank(), dist.get_world_size(), device, control)


def pick_device(choice: str) -> torch.device:
    gpus = torch.cuda.device_count() if choice != "cpu" and torch.cuda.is_available() else 0
    if not gpus and choice != "cuda":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= gpus:
        raise InputError(f"local rank {index} has no GPU: this machine shows {gpus}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _fresh_namespace(store: dist.Store, rank: int, size: int, timeout_s: int) -> dist.Store:
    """torchrun's store outlives a restart, and with it the addresses of the dead workers.

    Its restart count differs between nodes, so rank 0 names the attempt, and hands the name to
    each rank under a ticket that no earlier attempt can have used.
    """
    if rank:
        ticket = os.urandom(8).hex()
        store.set(f"muon_dist/ticket/{rank}", ticket)
        name = store.get(f"muon_dist/attempt/{ticket}").decode()
        store.add(f"muon_dist/joined/{name}", 1)
        return dist.PrefixStore(name, store)
    name, deadline = os.urandom(8).hex(), time.monotonic() + timeout_s
    while store.add(f"muon_dist/joined/{name}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("not every rank has started")
        for other in range(1, size):
            store.set(f"muon_dist/attempt/{store.get(f'muon_dist/ticket/{other}').decode()}", name)
        time.sleep(0.02)
    return dist.PrefixStore(name, store)
