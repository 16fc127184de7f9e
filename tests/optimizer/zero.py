"""DeepSpeed on CPU ranks. Importing it here, before ranks are forked, spares each the import."""

import logging
import os

import pytest
import torch
import torch.distributed as dist

from muon_dist.selftest import engines
from muon_dist.selftest.probe import Probe
from tests.optimizer.common import CPU, maker

os.environ["DS_ACCELERATOR"] = "cpu"
deepspeed = pytest.importorskip("deepspeed")
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes a minute to compile
deepspeed.get_accelerator().is_fp16_supported = lambda: True
logging.getLogger("DeepSpeed").setLevel(logging.ERROR)

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "loss_scale": 4}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}


def start_zero(stage, zero=None, config=None, probe=Probe, init=False, **options):
    config = {"zero_optimization": {**(zero or {})}, **(config or {})}
    if stage == 3:
        config["zero_optimization"].setdefault("stage3_param_persistence_threshold", 20)
    deepspeed.init_distributed("gloo")
    sharded = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=sharded, enabled=init):
        model = probe()
    return engines.zero(model, maker(**options), CPU, stage, **config)


def master_weights(job):
    """The float32 weights behind half-precision ones, by DeepSpeed's own accessors."""
    named, wrapper = job.probe.weights(), job.model.optimizer
    if next(iter(named.values())).dtype == torch.float32:
        return job.weights()
    if hasattr(wrapper, "fp32_groups"):
        halves, masters = (sum(g, []) for g in (wrapper.fp16_groups, wrapper.fp32_groups))  # noqa: RUF017
        master = dict(zip(halves, masters, strict=True))
        return {name: master[p].detach() for name, p in named.items()}
    dist.barrier()
    return {name: deepspeed.utils.safe_get_full_fp32_param(p) for name, p in named.items()}
