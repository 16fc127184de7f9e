"""Every setting of a run. The defaults are the built-in run, which needs no file or download."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, get_args

from muon_dist.dit.data import DataConfig
from muon_dist.dit.errors import InputError

OptimizerName = Literal["muon", "adamw"]


@dataclass(frozen=True)
class ModelConfig:
    """The transformer.

    Args:
        width: Size of a token.
        depth: Number of blocks.
        heads: Attention heads; must divide the width.
        mlp_width: Hidden size of a block's MLP.
        condition_width: Size of an image token.
        image_grid: The learnt image encoder makes this many tokens along each side.
    """

    width: int = 96
    depth: int = 3
    heads: int = 3
    mlp_width: int = 256
    condition_width: int = 96
    image_grid: int = 4

    def __post_init__(self) -> None:
        _within(self, "model.", 1, math.inf, *vars(self))
        if self.width % self.heads:
            raise InputError(f"model.heads ({self.heads}) must divide model.width ({self.width})")


@dataclass(frozen=True)
class FlowConfig:
    """The objective and the sampler. Time 0 is the clean shape and time 1 is noise.

    Args:
        target: What the model predicts: the velocity, or the clean sample.
        time_mean: Mean of the normal variable whose sigmoid is a training timestep.
        time_std: Its standard deviation.
        condition_dropout: Share of training examples whose image is hidden, for guidance.
        guidance: Classifier-free guidance scale; 1 is none.
        sample_steps: Euler steps from noise to a shape.
    """

    target: Literal["velocity", "sample"] = "sample"
    time_mean: float = 2.0
    time_std: float = 1.5
    condition_dropout: float = 0.0
    guidance: float = 1.0
    sample_steps: int = 8

    def __post_init__(self) -> None:
        _within(self, "flow.", -math.inf, math.inf, "time_mean")
        _within(self, "flow.", 0, math.inf, "time_std", "guidance")
        _within(self, "flow.", 0, 1, "condition_dropout")
        _within(self, "flow.", 1, math.inf, "sample_steps")
        if self.guidance != 1 and not self.condition_dropout:
            raise InputError("flow.guidance needs a model trained with flow.condition_dropout > 0")


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer and its schedule.

    Args:
        name: Muon on the hidden matrices and AdamW on the rest, or AdamW throughout.
        lr: Peak learning rate, for both rules.
        weight_decay: Decoupled decay.
        momentum: Muon's momentum.
        betas: AdamW's betas.
        scale: How Muon's update is scaled to a matrix's shape.
        split: Whether fused QKV and KV weights are orthogonalized as separate matrices.
        muon: Name globs of parameters to give to Muon against the automatic routing.
        adamw: Name globs of parameters to give to AdamW.
        max_grad_norm: Global clipping of the gradient; null for none.
        warmup_steps: Steps over which the rate rises from zero.
        decay_fraction: Last share of the steps, over which the rate falls linearly to zero.
        ema: Decay of the weights' moving average, which is what is evaluated and exported.
    """

    name: OptimizerName = "muon"
    lr: float = 5e-3
    weight_decay: float = 0.05
    momentum: float = 0.95
    betas: tuple[float, float] = (0.9, 0.95)
    scale: Literal["match_rms_adamw", "original", "spectral", "none"] = "match_rms_adamw"
    split: bool = True
    muon: tuple[str, ...] = ()
    adamw: tuple[str, ...] = ()
    max_grad_norm: float | None = 1.0
    warmup_steps: int = 50
    decay_fraction: float = 0.6
    ema: float = 0.98

    def __post_init__(self) -> None:
        _within(self, "optimizer.", 0, math.inf, "lr", "weight_decay", "warmup_steps")
        _within(self, "optimizer.", 0, 1, "momentum", "betas", "decay_fraction", "ema")
        _within(self, "optimizer.", 1e-12, math.inf, "max_grad_norm")


@dataclass(frozen=True)
class EvalConfig:
    """Measurements on held-out objects.

    Args:
        every: Steps between measurements of the held-out loss.
        split: The objects for those measurements. The final evaluation always uses the test split.
        examples: Images per measurement.
        pictures: Shapes to draw at each measurement and to export at the end; 0 for none.
    """

    every: int = 250
    split: Literal["validation", "test"] = "validation"
    examples: int = 256
    pictures: int = 12

    def __post_init__(self) -> None:
        _within(self, "eval.", 1, math.inf, "every", "examples")
        _within(self, "eval.", 0, math.inf, "pictures")


@dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoints, which are also written at the end and on SIGTERM.

    Args:
        every: Steps between checkpoints.
        keep: How many of the newest to keep.
    """

    every: int = 250
    keep: int = 3

    def __post_init__(self) -> None:
        _within(self, "checkpoint.", 1, math.inf, "every", "keep")


@dataclass(frozen=True)
class CompareConfig:
    """The `compare` command's budget, which is the same for each optimizer.

    Args:
        lrs: Learning rates to try.
        seeds: Fresh seeds with which to rerun the best rate.
        evaluations: Points on each rerun's curve.
        optimizers: Which to run; an ablation needs only one.
    """

    lrs: tuple[float, ...] = (3e-4, 6e-4, 1.25e-3, 2.5e-3, 5e-3, 1e-2)
    seeds: int = 3
    evaluations: int = 20
    optimizers: tuple[OptimizerName, ...] = ("muon", "adamw")

    def __post_init__(self) -> None:
        _within(self, "compare.", 0, math.inf, "lrs")
        _within(self, "compare.", 1, math.inf, "seeds", "evaluations")
        if not self.lrs or not self.optimizers:
            raise InputError("compare.lrs and compare.optimizers each need at least one entry")


@dataclass(frozen=True)
class Config:
    """A training run.

    Args:
        out: The run's folder. A run that is already there is resumed.
        steps: Optimizer steps in all.
        seed: Decides the initial weights, the order of the data and the noise.
        batch_size: Examples per step over all ranks, which need not divide it.
        micro_batch_size: Most examples on one rank at a time; the rest is accumulated.
        engine: How the model is spread over the ranks.
        zero_stage: DeepSpeed's ZeRO stage.
        shard_size: Ranks over which FSDP2 shards, replicating beyond (HSDP); null for all.
        device: Where to compute; auto is CUDA if there is any.
        precision: bfloat16 is autocast over float32 weights.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        compile: Run each block through torch.compile.
        log_every: Steps between writes of the metrics, the only time that the host waits for a GPU.
        timeout_s: How long ranks wait for one that has stalled.
    """

    out: str = "runs/tiny"
    steps: int = 1000
    seed: int = 0
    batch_size: int = 32
    micro_batch_size: int | None = None
    engine: Literal["ddp", "fsdp2", "deepspeed"] = "ddp"
    zero_stage: int = 2
    shard_size: int | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["float32", "bfloat16"] = "float32"
    activation_checkpointing: bool = False
    compile: bool = False
    log_every: int = 10
    timeout_s: int = 600
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    flow: FlowConfig = field(default_factory=FlowConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)

    def __post_init__(self) -> None:
        counts = ("steps", "batch_size", "micro_batch_size", "shard_size", "log_every", "timeout_s")
        _within(self, "", 1, math.inf, *counts)
        _within(self, "", 0, 2**32 - 1, "seed")
        _within(self, "", 0, 3, "zero_stage")
        if not self.out:
            raise InputError("out must name a folder")


def from_dict(kind: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """Build nested dataclasses from plain values. What is left out keeps its default."""
    arguments = {}
    for entry in fields(kind):
        if entry.name in values:
            value = values[entry.name]
            if value is None and type(None) not in get_args(entry.type):
                raise InputError(f"{prefix}{entry.name} has no value")
            if is_dataclass(entry.type):
                value = from_dict(entry.type, value, f"{entry.name}.")
            arguments[entry.name] = tuple(value) if isinstance(value, list) else value
    return kind(**arguments)


def _within(config: object, prefix: str, low: float, high: float, *names: str) -> None:
    for name in names:
        setting = getattr(config, name)
        for value in setting if isinstance(setting, tuple) else [setting]:
            if value is not None and not math.isfinite(value):
                raise InputError(f"{prefix}{name} must be finite, not {value}")
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise InputError(f"{prefix}{name} must be {bounds}, not {value}")
