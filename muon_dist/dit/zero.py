"""The DeepSpeed engine, in a file of its own because importing DeepSpeed is slow and optional."""

import os
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.utils import (
    safe_get_full_optimizer_state,
    safe_set_full_optimizer_state,
    safe_set_local_optimizer_state,
)
from torch import Tensor

from muon_dist.dit.engine import Engine, make_optimizer, micro_batches
from muon_dist.dit.flow import Net
from muon_dist.dit.model import DiT


class ZeroEngine(Engine):
    """Weights stay float32 under the model's own autocast, so they equal DeepSpeed's masters."""

    def settings(self) -> dict[str, Any]:
        count, size = micro_batches(self.config, self.job.size)
        return {
            "train_micro_batch_size_per_gpu": size,
            "gradient_accumulation_steps": count,
            "gradient_clipping": self.config.optimizer.max_grad_norm or 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": self.config.zero_stage,
                "reduce_bucket_size": min(2**26, sum(s.numel() for s in self.shapes.values())),
            },
        }

    def allocate(self) -> DiT:
        job = self.job
        for key, value in {"RANK": job.rank, "WORLD_SIZE": job.size, "LOCAL_RANK": 0}.items():
            os.environ.setdefault(key, str(value))
        if job.device.type == "cpu":  # else it needs a compiler, and a minute, for a shortcut
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
        if self.config.zero_stage < 3:
            return super().allocate()
        with deepspeed.zero.Init(config_dict_or_path=self.settings(), dtype=torch.float32):
            return DiT(self.config, self.spec)

    def start(self) -> None:
        self.optimizer = make_optimizer(self.config.optimizer, self.model, clip=False)
        self.net, *_ = deepspeed.initialize(
            model=self.model, optimizer=self.optimizer, config=self.settings()
        )
        if self.config.zero_stage in (1, 2):
            # These map state to parameters once, after stepping only the first group. With any
            # optimizer, the other groups' state must exist by then or it can never be reached.
            self.optimizer.state_dict()

    def shard(self, name: str) -> Tensor:
        return getattr(self.params[name], "ds_tensor", self.params[name]).detach()

    def cut(self, name: str, whole: Tensor) -> Tensor:
        if self.config.zero_stage < 3:
            return whole
        size = self.shard(name).numel()
        part = whole.flatten()[self.job.rank * size :][:size]
        return F.pad(part, (0, size - len(part)))

    def join(self, name: str, shard: Tensor) -> Tensor:
        if self.config.zero_stage < 3:
            return shard
        parts, shape = shard.new_empty(self.job.size, len(shard)), self.shapes[name]
        dist.all_gather(list(parts), shard)
        return parts.flatten()[: shape.numel()].view(shape)

    def backward(self, loss_of: Callable[[Net], Tensor], last: bool) -> Tensor:
        loss = loss_of(self.net)
        self.net.backward(loss * self.net.gradient_accumulation_steps())  # it takes their mean
        if not last:
            self.net.step()  # only counts the micro-batch
        return loss.detach()

    def update(self) -> Tensor:
        self.net.step()
        norm = self.net.get_global_grad_norm()
        return self.optimizer.grad_norm if norm is None else torch.as_tensor(norm)

    def skipped(self) -> Tensor:
        return super().skipped() + self.net.skipped_steps  # those never reach Muon

    def make_state(self) -> None:
        """DeepSpeed maps state to parameters only after a step, so take one that moves nothing."""
        for remaining in reversed(range(self.net.gradient_accumulation_steps())):
            self.backward(self.zero_loss, last=not remaining)
        self.step(lr=0.0)

    def get_moment(self, name: str, key: str) -> Tensor:
        if self.config.zero_stage == 0:
            return super().get_moment(name, key)
        return safe_get_full_optimizer_state(self.params[name], key)

    def set_moment(self, name: str, key: str, whole: Tensor) -> None:
        if self.config.zero_stage == 0:
            return super().set_moment(name, key, whole)
        if self.config.zero_stage == 3:  # its setter of whole tensors forgets the padding
            return safe_set_local_optimizer_state(self.params[name], self.cut(name, whole), key)
        return safe_set_full_optimizer_state(self.params[name], whole, key)
