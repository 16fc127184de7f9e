"""The checks behind `muon-dist check`. All ranks run each one together."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from muon_dist import Muon
from muon_dist.kernels.fallback import verdicts
from muon_dist.selftest import engines
from muon_dist.selftest.probe import Probe, initial

Finding = tuple[bool | None, str]  # passed, failed or (None) not run, and what was seen
STEPS = 3
EXACT = {"ns_steps": 5, "ns_dtype": torch.float32}


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[], Finding]]]:
    ranks = dist.get_world_size()
    layouts: dict[str, Any] = {"DDP": engines.ddp, "FSDP2": engines.fsdp2, "FSDP1": engines.fsdp1}
    if ranks >= 4 and ranks % 2 == 0:
        layouts["HSDP"] = partial(engines.fsdp2, replicas=2)
        layouts["FSDP2 over TP"] = partial(engines.fsdp2, tp=2)
    for name, layout in layouts.items():
        yield name, partial(_compare, layout, device, EXACT, 1e-4)
    for stage in (1, 2, 3):
        zero = partial(_compare, partial(engines.zero, stage=stage), device, EXACT, 1e-4)
        present = importlib.util.find_spec("deepspeed")
        yield f"ZeRO-{stage}", zero if present else lambda: (None, "DeepSpeed is not installed")
    tolerance = 1e-3 if device.type == "cpu" else 0.1  # a GPU rounds the direction to bfloat16
    yield "default arithmetic", partial(_compare, engines.fsdp2, device, {}, tolerance)
    yield "step time", partial(_time_steps, device)
    yield "kernels", partial(_kernels, device)


def _compare(layout: Any, device: torch.device, options: Any, tolerance: float) -> Finding:
    """A layout on these devices against one process on the CPU in float64."""

    def train(layout: Any, probe: Probe, device: torch.device, **options: Any) -> Any:
        job = layout(probe, lambda p, model: Muon(p.groups(), 0.02, model=model, **options), device)
        for step in range(STEPS):
            job.train(step)
        return job.weights()

    found = train(layout, Probe(), device, **options)
    alone = {**options, "ns_dtype": torch.float64, "process_group": "local"}
    expected = train(engines.single, Probe().double(), torch.device("cpu"), **alone)
    errors = [
        (found[name] - w).norm() / (w - initial(name, w.shape)).norm()
        for name, w in expected.items()
    ]
    error = torch.stack(errors).max().item()
    copies: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(copies, b"".join(bytes(w.untyped_storage()) for w in found.values()))
    if len(set(copies)) > 1:
        return False, "the ranks' weights differ"
    return error <= tolerance, f"off by {error:.1e} of the weight change (limit {tolerance:.0e})"


def _time_steps(device: torch.device) -> Finding:
    width, blocks = (192, 2) if device.type == "cpu" else (1536, 8)
    sides = [(width, width)] * 6 + [(width, 4 * width), (4 * width, width)]
    model = nn.Sequential(*(nn.Linear(*s, bias=False, device=device) for s in sides * blocks))
    fully_shard(model, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)))
    for param in model.parameters():
        param.grad = param.detach().clone()
    times = []
    for optimizer in (Muon(model.parameters()), torch.optim.AdamW(model.parameters(), fused=True)):
        seconds = []
        for _ in range(7):
            dist.barrier()
            start = time.perf_counter()
            optimizer.step()
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        times.append(median(seconds[2:]) * 1e3)
    slowest = torch.tensor(times, device=device)
    dist.all_reduce(slowest, op=dist.ReduceOp.MAX)
    size = sum(param.numel() for param in model.parameters()) / 1e6
    return True, "Muon {:.1f} ms, fused AdamW {:.1f} ms".format(*slowest) + f" ({size:.0f}M, FSDP2)"


def _kernels(device: torch.device) -> Finding:
    """Each kernel was compared with its twin when the checks above first used it."""
    if device.type != "cuda":
        return None, "a CPU runs their torch twins"
    if failed := [f"{name}: {reason}" for name, reason in verdicts().items() if reason]:
        return False, failed[0].splitlines()[0]
    return True, f"{len(verdicts())} agree with their twins"
