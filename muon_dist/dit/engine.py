"""The little that differs between engines: wrapping, stepping, and where a weight's shard lies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from muon_dist import Muon, param_groups
from muon_dist.dit.config import Config, OptimizerConfig
from muon_dist.dit.data import Spec
from muon_dist.dit.errors import InputError
from muon_dist.dit.flow import Net
from muon_dist.dit.job import Job
from muon_dist.dit.model import DiT, meta_model

Reader = Callable[[str, Sequence[int]], Tensor]  # a name and shape to the whole tensor, on the CPU


def make_optimizer(config: OptimizerConfig, model: nn.Module, clip: bool = True) -> Muon:
    try:
        groups = param_groups(
            model,
            muon=config.muon if config.name == "muon" else (),
            adamw=config.adamw if config.name == "muon" else "*",
            split=None if config.split else {"*.to_qkv.weight": 1, "*.to_kv.weight": 1},
        )
        return Muon(
            groups,
            lr=config.lr,
            weight_decay=config.weight_decay,
            momentum=config.momentum,
            betas=config.betas,
            adjust_lr_fn=config.scale,
            max_grad_norm=config.max_grad_norm if clip else None,
            model=model,
        )
    except ValueError as error:
        raise InputError(f"optimizer: {error}") from error


def micro_batches(config: Config, ranks: int) -> tuple[int, int]:
    """How many forward passes each rank makes in a step, and of how many examples."""
    share = -(-config.batch_size // ranks)
    count = -(-share // (config.micro_batch_size or share))
    return count, -(-share // count)


class Engine:
    """A model and its optimizer under DDP. Subclasses shard them.

    Tensors enter and leave whole, one at a time, so checkpoints and initial weights know nothing
    of engines or rank counts.
    """

    model: DiT
    net: Any  # the model as it is called
    optimizer: Muon

    def __init__(self, config: Config, spec: Spec, job: Job, weights: Reader) -> None:
        self.config, self.spec, self.job = config, spec, job
        self.shapes = {name: p.shape for name, p in meta_model(config, spec).named_parameters()}
        self.model = self.allocate()
        self.params: dict[str, Any] = dict(self.model.named_parameters())
        for name, shape in self.shapes.items():
            self.shard(name).copy_(self.cut(name, weights(name, shape)))
        self.start()
        if config.compile:
            for block in self.model.blocks:
                block.compile()

    def allocate(self) -> DiT:
        return meta_model(self.config, self.spec).to_empty(device=self.job.device)

    def start(self) -> None:
        self.net = DistributedDataParallel(self.model, gradient_as_bucket_view=True)
        self.optimizer = make_optimizer(self.config.optimizer, self.net)
        # DDP regroups its buckets after one pass, which changes the order of its sums. Getting
        # that over with makes a resumed run's first step the same as the unbroken run's.
        self.backward(self.zero_loss, last=True)
        self.optimizer.zero_grad()

    def shard(self, name: str) -> Tensor:
        """This rank's part of a weight, to read or to write."""
        return self.params[name].detach()

    def cut(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that is laid out like the weight."""
        return whole

    def join(self, name: str, shard: Tensor) -> Tensor:
        """The inverse of `cut`, and a collective."""
        return shard

    def accumulating(self, last: bool) -> AbstractContextManager:
        return nullcontext() if last else self.net.no_sync()

    def backward(self, loss_of: Callable[[Net], Tensor], last: bool) -> Tensor:
        """Add one micro-batch's gradient. Gradients are summed over these, averaged over ranks."""
        with self.accumulating(last):
            loss = loss_of(self.net)
            loss.backward()
        return loss.detach()

    def step(self, lr: float) -> Tensor:
        """Update the weights, and return the gradient's norm before clipping."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        return self.update()

    def update(self) -> Tensor:
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.optimizer.grad_norm

    def moments(self) -> Iterator[tuple[str, str]]:
        """The (parameter name, state key) of each tensor that the optimizer's rules need."""
        routed = make_optimizer(self.config.optimizer, meta_model(self.config, self.spec))
        for group in routed.param_groups:
            for name in group["param_names"]:
                yield name, "exp_avg"
                if not group["use_muon"]:
                    yield name, "exp_avg_sq"

    def make_state(self) -> None:
        self.optimizer.state_dict()

    def get_moment(self, name: str, key: str) -> Tensor:
        return self.join(name, _local(self.optimizer.state[self.params[name]][key]))

    def set_moment(self, name: str, key: str, whole: Tensor) -> None:
        _local(self.optimizer.state[self.params[name]][key]).copy_(self.cut(name, whole))

    def skipped(self) -> Tensor:
        """The steps that a non-finite gradient has cancelled since this engine started."""
        return self.optimizer.skipped_steps

    def counters(self) -> list[Tensor]:
        """AdamW's step counts. They are equal, since every weight always has a gradient."""
        return [state["step"] for state in self.optimizer.state.values() if "step" in state]

    def zero_loss(self, net: Net) -> Tensor:
        """A loss that reaches every weight and gives each a zero gradient."""
        spec, zeros = self.spec, torch.zeros(1, device=self.job.device)
        pixels = (spec.image_channels, spec.image_size, spec.image_size)
        condition = zeros.new_zeros(1, *((1, spec.feature_dim) if spec.feature_dim else pixels))
        tokens, coords = zeros.new_zeros(1, 1, spec.channels), zeros.new_zeros(1, 1, 3).long()
        return 0 * net(tokens, zeros, coords, None, condition, zeros).sum()


class FSDP2Engine(Engine):
    def allocate(self) -> DiT:
        config, job = self.config, self.job
        shards = min(config.shard_size or job.size, job.size)
        if job.size % shards:
            raise InputError(f"shard_size ({shards}) must divide the number of ranks ({job.size})")
        axes = {"replicate": job.size // shards} if shards < job.size else {}
        axes["shard"] = shards
        mesh = init_device_mesh(job.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
        half = torch.bfloat16 if config.precision == "bfloat16" else None
        policy = MixedPrecisionPolicy(half, torch.float32, cast_forward_inputs=False)
        model = meta_model(config, self.spec)
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        return model.to_empty(device=job.device)

    def start(self) -> None:
        self.net = self.model
        self.optimizer = make_optimizer(self.config.optimizer, self.model)

    def shard(self, name: str) -> Tensor:
        return _local(self.params[name])

    def cut(self, name: str, whole: Tensor) -> Tensor:
        mesh = self.params[name].device_mesh
        rows = -(-len(whole) // mesh["shard"].size())
        start = rows * mesh.get_local_rank("shard")
        return whole[start : start + rows]

    def join(self, name: str, shard: Tensor) -> Tensor:
        like = self.params[name]
        layout = {"shape": like.shape, "stride": like.stride()}
        return DTensor.from_local(shard, like.device_mesh, like.placements, **layout).full_tensor()

    def accumulating(self, last: bool) -> AbstractContextManager:
        # Gradients stay sharded between micro-batches; only the sum over replicas waits.
        self.net.set_requires_all_reduce(last)
        return nullcontext()


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
