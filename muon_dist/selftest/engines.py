"""The probe model under each engine, set up as a user would."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from muon_dist import Muon
from muon_dist.selftest.probe import Block, Probe, Weight

MakeOptimizer = Callable[[Probe, nn.Module], Muon]  # from the probe and its wrapper


@dataclass
class Job:
    probe: Probe
    model: Any  # the probe in its wrapper
    optimizer: Muon
    device: torch.device
    data_rank: int = 0
    data_ranks: int = 1
    unsharded: Callable[[], AbstractContextManager[Any]] = nullcontext

    def loss(self, step: int) -> Tensor:
        start = torch.zeros((), device=self.device, requires_grad=True)
        return self.model(start, step, self.data_rank, self.data_ranks)

    def train(self, step: int) -> None:
        self.loss(step).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self) -> dict[str, Tensor]:
        """Whole float64 copies on the CPU; a collective."""
        with self.unsharded(), torch.no_grad():
            return {
                name: (w.to(self.device).full_tensor() if isinstance(w, DTensor) else w)  # type: ignore[attr-defined]
                .to("cpu", torch.float64, copy=True)
                for name, w in self.probe.weights().items()
            }


class DeepSpeedJob(Job):
    def train(self, step: int) -> None:
        for _ in range(self.model.gradient_accumulation_steps()):
            self.model.backward(self.loss(step))
            self.model.step()


def _job(probe: Probe, model: nn.Module, make: MakeOptimizer, device: torch.device) -> Job:
    return Job(probe, model, make(probe, model), device, dist.get_rank(), dist.get_world_size())


def single(probe: Probe, make: MakeOptimizer, device: torch.device) -> Job:
    return Job(probe.to(device), probe, make(probe, probe), device)


def ddp(probe: Probe, make: MakeOptimizer, device: torch.device) -> Job:
    return _job(probe, DistributedDataParallel(probe.to(device)), make, device)


def fsdp2(
    probe: Probe,
    make: MakeOptimizer,
    device: torch.device,
    replicas: int = 1,
    tp: int = 1,
    **options: Any,
) -> Job:
    """FSDP2; HSDP with `replicas`; over tensor parallelism with `tp`, which may be all ranks."""
    ranks = dist.get_world_size()
    shape, axes = (replicas, ranks // replicas // tp, tp), ("replicate", "shard", "tp")
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=axes)
    probe.to(device)
    for index, module in enumerate(m for m in probe.modules() if isinstance(m, Weight)):
        dim = index % 3  # in turn by rows, by columns and not at all, where it divides evenly
        if tp > 1 and dim < min(2, len(module.shape)):
            # Older FSDP2 also needs equal shares of the rows that TP leaves it.
            parts = ranks if dim == 0 and torch.__version__ < "2.8" else tp
            uneven = module.shape[dim] % parts and ranks > tp
            if not uneven:
                sharded = distribute_tensor(module.weight.detach(), mesh["tp"], [Shard(dim)])
                module.weight = nn.Parameter(sharded)
    if ranks > tp or tp == 1:
        data_mesh = mesh["replicate", "shard"] if replicas > 1 else mesh["shard"]
        for unit in (*probe.blocks, probe):
            fully_shard(unit, mesh=data_mesh, **options)
    return Job(probe, probe, make(probe, probe), device, dist.get_rank() // tp, ranks // tp)


def fsdp1(probe: Probe, make: MakeOptimizer, device: torch.device, **options: Any) -> Job:
    options = {"use_orig_params": True, "auto_wrap_policy": ModuleWrapPolicy({Block}), **options}
    model = FullyShardedDataParallel(probe, device_id=device, **options)
    job = _job(probe, model, make, device)
    job.unsharded = lambda: FullyShardedDataParallel.summon_full_params(model, writeback=False)
    return job


def zero(
    probe: Probe, make: MakeOptimizer, device: torch.device, stage: int, **config: Any
) -> DeepSpeedJob:
    import deepspeed

    if device.type == "cpu":  # else it needs a compiler, and a minute, for a shortcut
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **config,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 4096,
            **config.get("zero_optimization", {}),
        },
    }
    optimizer = make(probe, probe)
    engine, *_ = deepspeed.initialize(model=probe, optimizer=optimizer, config=config)
    job = DeepSpeedJob(probe, engine, optimizer, device, dist.get_rank(), dist.get_world_size())
    job.unsharded = lambda: deepspeed.zero.GatheredParameters(list(probe.parameters()))
    return job
