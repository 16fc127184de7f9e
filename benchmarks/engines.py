"""The workload under each real engine, reduced to the part that goes on the clock."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from benchmarks.cases import Case
from benchmarks.workload import Block, Stack


class Engine:
    """One process, DDP or FSDP. One backward pass leaves the gradients that every step uses."""

    optimizer: Any

    def __init__(self, case: Case, layout: str, device: torch.device) -> None:
        self.case, self.layout, self.device = case, layout, device
        self.stack = Stack(case.shapes, device)
        self.model: Any = self.stack
        self.mesh: DeviceMesh | None = None
        if layout == "ddp":
            self.model = DistributedDataParallel(self.stack, gradient_as_bucket_view=True)
        elif layout == "fsdp1":
            policy = ModuleWrapPolicy({Block})
            self.model = FullyShardedDataParallel(
                self.stack, auto_wrap_policy=policy, use_orig_params=True, device_id=device
            )
        elif layout in ("fsdp2", "hsdp"):
            axes = {"replicate": 2, "shard": case.ranks // 2}
            axes = axes if layout == "hsdp" else {"shard": case.ranks}
            sizes, names = tuple(axes.values()), tuple(axes)
            self.mesh = init_device_mesh(device.type, sizes, mesh_dim_names=names)
            for unit in (*self.stack.blocks, self.stack):
                fully_shard(unit, mesh=self.mesh)

    @property
    def params(self) -> list[nn.Parameter]:
        return list(self.stack.parameters())

    def forward(self) -> Tensor:
        return self.model(torch.zeros((), device=self.device, requires_grad=True))

    def start(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.forward().backward()

    def before_step(self) -> None:
        """Work that each step needs, off the clock."""

    def step(self) -> None:
        self.optimizer.step()

    def state_dict(self) -> object:
        return self.optimizer.state_dict()

    def whole_weights(self) -> Iterator[Tensor]:
        """A collective."""
        summon = FullyShardedDataParallel.summon_full_params
        with summon(self.model, writeback=False) if self.layout == "fsdp1" else nullcontext():
            yield from (p.full_tensor() if isinstance(p, DTensor) else p for p in self.params)


class Zero(Engine):
    """DeepSpeed's own Muon works in backward() too, so all are timed on backward() and step()."""

    def start(self, optimizer: Any) -> None:
        """`optimizer` is an optimizer, or else the config's block that names DeepSpeed's own."""
        import deepspeed

        own, stage = isinstance(optimizer, dict), int(self.layout[-1])
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,  # it would shrink the update of DeepSpeed's Muon
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": stage,
                "reduce_scatter": not (own and stage == 3),  # its Muon refuses to run with it there
                "reduce_bucket_size": min(self.case.elements, 500_000_000),
                "save_muon_momentum_buffer_in_memory": True,
            },
        }
        if own:
            config["optimizer"], optimizer = optimizer, None
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute to compile
        deepspeed.init_distributed(dist.get_backend())
        self.model, *_ = deepspeed.initialize(model=self.stack, optimizer=optimizer, config=config)
        self.optimizer = self.model.optimizer.optimizer

    def before_step(self) -> None:
        self._loss = self.forward()

    def step(self) -> None:
        self.model.backward(self._loss)
        self.model.step()

    def state_dict(self) -> object:
        return self.model.optimizer.state_dict()

    def whole_weights(self) -> Iterator[Tensor]:
        import deepspeed

        with deepspeed.zero.GatheredParameters(self.params):
            yield from self.params
