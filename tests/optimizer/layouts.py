"""Every layout that torch itself offers, by name."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, ShardingStrategy
from torch.distributed.tensor import Shard

from muon_dist.selftest import engines
from muon_dist.selftest.probe import Probe
from tests.optimizer.common import CPU, maker


def _hybrid(*args):
    mesh = init_device_mesh("cpu", (2, 2) if dist.get_world_size() == 4 else (1, 3))
    return engines.fsdp1(*args, sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh)


def _by_columns(param):
    return Shard(1) if param.ndim > 1 and param.shape[1] % dist.get_world_size() == 0 else None


LAYOUTS = {
    "ddp": engines.ddp,
    "fsdp2": engines.fsdp2,
    "fsdp2-columns": lambda *args: engines.fsdp2(*args, shard_placement_fn=_by_columns),
    "fsdp2-offload": lambda *args: engines.fsdp2(*args, offload_policy=CPUOffloadPolicy(False)),
    "hsdp": lambda *args: engines.fsdp2(*args, replicas=2 + dist.get_world_size() % 2),
    "tp": lambda *args: engines.fsdp2(*args, tp=dist.get_world_size()),
    "fsdp2-tp": lambda *args: engines.fsdp2(*args, tp=2 + dist.get_world_size() % 2),
    "fsdp1": engines.fsdp1,
    "fsdp1-grad": lambda *a: engines.fsdp1(*a, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1-hybrid": _hybrid,
}


def start(layout, probe=None, **options):
    return LAYOUTS[layout](probe or Probe(), maker(**options), CPU)
