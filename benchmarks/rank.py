"""One rank of one contender. It runs each command that it is sent, and answers with figures."""

import os
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist

from benchmarks import contenders, link, workload
from benchmarks.cases import Case
from benchmarks.counting import Counter, storages_in
from benchmarks.engines import Engine, Zero
from muon_dist.kernels.fallback import verdicts

FARTHEST = 0.8  # from the polar factor; the gradient itself, at its best scale, is about 0.9 away


class Rank:
    def __init__(self, case: Case, name: str, rank: int, store: str, spaces: list[str]) -> None:
        self.case, self.name, self.contender = case, name, contenders.CONTENDERS[name]
        self.gpu = case.device == "cuda"
        self.device = torch.device("cuda", rank) if self.gpu else torch.device("cpu")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(case.ranks))
        os.environ["LOCAL_WORLD_SIZE"] = str(case.ranks)
        os.environ["GLOO_SOCKET_IFNAME"] = link.enter(spaces[rank]) if spaces else "lo"
        if self.gpu:
            torch.cuda.set_device(self.device)
            torch._dynamo.config.cache_size_limit = 256  # peers compile once for each shape
        contenders.load(name, case)
        if not case.half:
            contenders.force_float32(name)
        backend = "nccl" if self.gpu else "gloo"
        dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=case.ranks)
        layout = self.contender.alone if case.layout == "single" else case.layout
        self.engine = (Zero if case.zero else Engine)(case, layout, self.device)

    def _clock(self, work: Callable[[], object]) -> float:
        def now() -> float:
            if self.gpu:
                torch.cuda.synchronize()
            return time.perf_counter()

        dist.barrier()
        start = now()
        work()
        return now() - start

    def start(self) -> dict[str, Any]:
        """Build the optimizer, take its first step and check what that did to the weights."""
        engine, built = self.engine, []
        figures = {"constructor": self._clock(lambda: built.append(self.contender.build(engine)))}
        if isinstance(built[0], dict):  # DeepSpeed builds its own, inside initialize()
            figures.clear()
        engine.start(built[0])
        for shape in {shape for block in self.case.shapes for shape in block}:
            workload.spiked(shape, self.device)
        (figures["first_step"],) = self.steps(1)
        if self.name != contenders.ENGINE:
            step = self.contender.step
            quality = workload.quality(engine.whole_weights(), step or (lambda *_: 1))
            if step and (distance := quality["worst_distance"]) > FARTHEST:
                raise ArithmeticError(f"an update is {distance:.2f} from the polar factor")
            figures.update(quality if step else {})
        if not self.case.zero:
            workload.spiked.cache_clear()
        if self.gpu:  # peers tune their kernels and record their graphs in these steps
            self.steps(3)
            torch.cuda.empty_cache()  # what set-up left cached would crowd the others out
            self.steps(1)
        return figures

    def steps(self, count: int) -> list[float]:
        times = []
        for _ in range(count):
            self.engine.before_step()
            times.append(self._clock(self.engine.step))
        return times

    def _kept(self) -> list[Any]:
        """Weights, gradients and state."""
        optimizer = self.engine.optimizer
        params = self.engine.params + [p for g in optimizer.param_groups for p in g["params"]]
        return [params, [p.grad for p in params], list(optimizer.state.values())]

    def inspect(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        if self.gpu:  # the allocator also sees inside compiled code
            torch.cuda.reset_peak_memory_stats()
            self.steps(1)
            kept = sum(s.nbytes() for s in storages_in(self._kept()).values() if s.is_cuda)
            figures["scratch"] = torch.cuda.max_memory_allocated() - kept
            notes = [f"no kernel for {name}" for name, why in verdicts().items() if why]
            if "gram_newton_schulz" in self.contender.modules:
                notes += [] if contenders.gram_kernels(self.device) else ["without its kernels"]
            figures["notes"] = notes
        elif torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise RuntimeError("it ran compiled code, while the others are eager")
        return figures

    def save(self) -> dict[str, Any]:
        return {"state_dict": self._clock(self.engine.state_dict)}

    def count(self) -> dict[str, Any]:
        self.engine.before_step()
        counter = Counter(self._kept())
        with torch.compiler.set_stance("force_eager"):
            counter.run(self.engine.step)
        if not self.case.half and counter.dtypes - {"float32"}:
            raise ArithmeticError(f"its products are in {sorted(counter.dtypes)}, not float32")
        return {
            "calls": counter.calls,
            "flops": counter.flops,
            "halved_flops": counter.flops - counter.symmetric_flops / 2,
            "sent": counter.sent,
            "dtypes": sorted(counter.dtypes),
            **({} if self.gpu else {"scratch": counter.scratch}),
        }


def serve(pipe: Connection, log: Path, *identity: Any) -> None:
    """Answer each command with (reason of a failure, result)."""
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    torch.set_num_threads(1)
    try:
        rank = Rank(*identity)
        while True:
            command, *arguments = pipe.recv()
            pipe.send((None, getattr(rank, command)(*arguments)))
    except Exception as error:
        traceback.print_exc()
        pipe.send((reason_of(error), None))
        pipe.recv()  # until ended: leaving would make the other ranks fail for a false reason


def reason_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
