"""One job for every trainer: a tiny GPT-2, with tied, fused and (in, out) weights.

Each step sees the whole data set, so its gradient does not depend on how a trainer deals it out.
"""

import contextlib
import functools
import gc
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.tensor import DTensor

from tests.optimizer.zero import deepspeed
from tests.ranks import run_ranks
from tests.reference import JORDAN, Reference, assert_identical

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
GPT2 = transformers.GPT2LMHeadModel  # loaded lazily: do it before the ranks are forked

STEPS, SAVED_AT, CLIP = 3, 2, 0.5
EXACT = {"ns_coefficients": JORDAN, "ns_dtype": torch.float32}
SETTINGS = {"lr": 0.01, "weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-3}
TOKENS = torch.randint(23, (12, 12), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "n_positions": 12, "n_embd": 10, "n_layer": 2, "n_head": 2}
    rest = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "initializer_range": 0.2}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2(transformers.GPT2Config(**sizes, **rest, **tokens, use_cache=False))


def decline(step):
    return 1 - step / STEPS


def keys_of(name, weight):
    if ".h." not in name or weight.ndim < 2:
        return {"use_muon": False, "weight_decay": 0.0}
    return {"use_muon": True, "transposed": True, "split": 3 if "c_attn" in name else 1}


@functools.cache
def reference():
    """The run in one process and in float64, with a learning rate that declines."""
    model = gpt2().double()
    named = dict(model.named_parameters())
    keys = {name: keys_of(name, weight) for name, weight in named.items()}
    expected = Reference(named, keys, max_grad_norm=CLIP, **SETTINGS)
    for step in range(STEPS):
        for name, weight in named.items():
            weight.data = torch.from_numpy(expected.w[name])
            expected.options[name]["lr"] = SETTINGS["lr"] * decline(step)
        logits = model(TOKENS).logits[:, :-1]
        loss = torch.nn.functional.cross_entropy(logits.mT, TOKENS[:, 1:])
        expected.step(dict(zip(named, torch.autograd.grad(loss, named.values()), strict=True)))
    return expected


def batch_size():
    """For two batches a step."""
    return len(DATA) // 2 // dist.get_world_size()


def whole_weights(model, wrapper):
    """Copies of GPT-2's weights, however `wrapper` has sharded them."""
    with (
        FullyShardedDataParallel.summon_full_params(wrapper, writeback=False)
        if isinstance(wrapper, FullyShardedDataParallel)
        else deepspeed.zero.GatheredParameters(list(model.parameters()))
    ):
        return {
            name.replace("_fsdp_wrapped_module.", ""): (
                p.full_tensor() if isinstance(p, DTensor) else p.clone()
            ).detach()
            for name, p in model.named_parameters()
        }


def on_ranks(count, function, *args, **kwargs):
    gc.freeze()  # or each rank's collector copies every page of the libraries imported here
    try:
        return run_ranks(count, function, *args, **kwargs)
    finally:
        gc.unfreeze()


def assert_right_and_resumed(engine, train_and_resume, *args):
    """On each rank the function returns the weights of an unbroken run and of a resumed one."""
    expected = reference()
    # DDP reorders its buckets after a first step, which changes how a sum over three ranks rounds.
    by_rank = on_ranks(2 if engine == "ddp" else 3, train_and_resume, *args)
    expected.assert_matches(by_rank[0][0])
    for runs in by_rank:
        for weights in runs:
            assert_identical(weights, by_rank[0][0])


def zero_config(stage, zero=None, **config):
    small = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    small |= {"stage3_param_persistence_threshold": 20, "stage3_prefetch_bucket_size": 4096}
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 2,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, **small, **(zero or {})},
        **config,
    }


def allow_fsdp1_checkpoints():
    """Trainers save with `offload_to_cpu`, for which FSDP1 assumes that it starts on a GPU.

    From the CPU it reads freed weights and overwrites one moment with the next, AdamW's too.
    """
    torch.Tensor.cpu = torch.Tensor.clone
    FlatParamHandle.to_cpu = contextlib.nullcontext


def start_accelerate(engine):
    """Accelerate offers FSDP and DeepSpeed only on GPUs, so tell it what it would find there."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.update(OMP_NUM_THREADS="1", ACCELERATE_USE_DEEPSPEED=str(engine == "deepspeed"))
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # FSDP takes "cpu:0" for another device
    if engine == "deepspeed":
        accelerate.PartialState(backend="gloo")
    elif engine == "ddp":
        accelerate.PartialState(cpu=True)
    else:
        accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU
        allow_fsdp1_checkpoints()
