"""Each optimizer at its best settings, all with Nesterov momentum and the same decay."""

import math
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

import muon_dist
from benchmarks.cases import Case
from benchmarks.engines import Engine
from muon_dist import kernels

LR = 1e-3
RATES: dict[str, Any] = {"lr": LR, "weight_decay": 0.1}
PLAIN, DTENSOR, ZERO = ("single", "ddp"), ("fsdp2", "hsdp"), ("zero2", "zero3")
ALL = (*PLAIN, *DTENSOR, "fsdp1", *ZERO)
OURS, ENGINE = "muon_dist", "engine-alone"


def _matching_adamw(rows: int, cols: int) -> float:
    return LR * 0.2 * math.sqrt(max(rows, cols))


def _original(rows: int, cols: int) -> float:
    return LR * math.sqrt(max(1, rows / cols))


@dataclass(frozen=True)
class Contender:
    build: Callable[[Engine], Any]
    layouts: tuple[str, ...]
    modules: tuple[str, ...] = ()  # a peer's Muon code, where it names its half precision
    step: Callable[[int, int], float] | None = _matching_adamw  # None if it is no Muon
    alone: str = "single"  # the layout that it needs in one process


def _ours(engine: Engine) -> Any:
    return muon_dist.Muon(
        [{"params": engine.params, "use_muon": True, "split": 1, "transposed": False}],
        model=engine.model,
        ns_dtype=engine.case.dtype,
        process_group="local" if engine.layout == "single" else None,
        **RATES,
    )


def _twins(engine: Engine) -> Any:
    """Ours where no kernel can be imported, so that each gives way to its torch twin."""
    for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        if module.name.endswith("_triton"):
            sys.modules[module.name] = None  # type: ignore[assignment]
    return _ours(engine)


class _Idle(torch.optim.SGD):
    """Shows what the engine costs with no optimizer."""

    def step(self, closure: Any = None) -> Any:
        return None


def _torch_muon(engine: Engine) -> Any:
    return torch.optim.Muon(engine.params, adjust_lr_fn="match_rms_adamw", **RATES)


def _torchtitan(engine: Engine) -> Any:
    from torchtitan.distributed import flex_shard

    mesh: Any = engine.mesh
    names = [name for name, _ in engine.stack.named_parameters()]
    owned = dict.fromkeys(mesh.mesh_dim_names, flex_shard.Owned())
    layout = flex_shard.ComputeLayout(owned, compute_dtype=_half(engine.case))
    # With a block for each rank, every bucket can be balanced exactly.
    blocks = tuple(f"blocks.{i}.*" for i in range(len(engine.stack.blocks)))
    ranks = engine.case.ranks
    return flex_shard.DistMuon(
        [{"params": engine.params, "param_names": names}],
        compute_sharding_by_fqn=dict.fromkeys(names, layout),
        bucket_configs=[
            flex_shard.BucketConfig(blocks[i : i + ranks]) for i in range(0, len(blocks), ranks)
        ],
        transport_meshes=[mesh._flatten()] if mesh.ndim > 1 else [],
        adjust_lr_fn="match_rms_adamw",
        **RATES,
    )


def _half(case: Case) -> torch.dtype:
    return torch.bfloat16 if case.half else torch.float32


def gram_kernels(device: torch.device) -> bool:
    """Whether Gram Newton–Schulz can use its kernels, which need Hopper or later, and quack."""
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return hopper and find_spec("quack") is not None


def _gram(engine: Engine) -> Any:
    import gram_newton_schulz

    return gram_newton_schulz.Muon(
        engine.params,
        ns_use_kernels=gram_kernels(engine.device),
        gram_newton_schulz_restart_iterations=[2],
        **RATES,
    )


def _dion(engine: Engine, gram: bool = False) -> Any:
    import dion

    replicas = dist.group.WORLD if engine.layout == "ddp" else None
    return dion.Muon(
        engine.params,
        distributed_mesh=replicas if engine.mesh is None else engine.mesh["shard"],
        nesterov=True,
        adjust_lr="rms_norm",
        use_gram_newton_schulz=gram,
        use_triton=gram_kernels(engine.device) if gram else engine.device.type == "cuda",
        **RATES,
    )


def _deepspeed(engine: Engine) -> Any:
    if engine.case.zero:
        return {"type": "Muon", "params": {**RATES, "ns_method": "gram", "torch_adam": True}}
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam  # what stage 0 runs

    return MuonWithAuxAdam([{"params": engine.params, "use_muon": True, **RATES}])


# Those that compile come last, to inherit the time that the others leave.
CONTENDERS = {
    OURS: Contender(_ours, ALL),
    "muon_dist-twins": Contender(_twins, ALL),
    "adamw": Contender(lambda e: torch.optim.AdamW(e.params, fused=True, **RATES), ALL, step=None),
    ENGINE: Contender(lambda e: _Idle(e.params, **RATES), ZERO, step=None),
    "torch": Contender(_torch_muon, (*PLAIN, *DTENSOR), ("torch.optim._muon",)),
    "torchtitan": Contender(
        _torchtitan, ("single", *DTENSOR), ("torchtitan.distributed.flex_shard",), alone="fsdp2"
    ),
    "deepspeed": Contender(
        _deepspeed, (*PLAIN, *ZERO), ("deepspeed.runtime.zero.muon.original_muon",), _original
    ),
    "gns": Contender(_gram, PLAIN, ("gram_newton_schulz",)),
    "dion": Contender(_dion, (*PLAIN, *DTENSOR), ("dion",)),
    "dion-gns": Contender(
        lambda engine: _dion(engine, gram=True), (*PLAIN, *DTENSOR), ("dion", "gram_newton_schulz")
    ),
}


def entrants(case: Case) -> list[str]:
    """Who is asked to run. On a CPU ours has no kernels, so its twins would only repeat it."""
    names = case.only or [n for n in CONTENDERS if case.device != "cpu" or "twins" not in n]
    return [name for name in CONTENDERS if (case.zero if name == ENGINE else name in names)]


def load(name: str, case: Case) -> None:
    for module in CONTENDERS[name].modules + (("deepspeed",) if case.zero else ()):
        import_module(module)


def force_float32(name: str) -> None:
    """Make a peer's half dtypes mean float32, in this process and at no cost to a step.

    CPUs emulate half precision, and beating that would prove nothing.
    """
    stand_in = ModuleType("torch")
    vars(stand_in).update(vars(torch), float16=torch.float32, bfloat16=torch.float32)
    prefixes = tuple(f"{module}." for module in CONTENDERS[name].modules)
    for path, module in list(sys.modules.items()):
        if f"{path}.".startswith(prefixes) and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    if prefixes:
        torch.Tensor.bfloat16 = torch.Tensor.float  # type: ignore[method-assign]
