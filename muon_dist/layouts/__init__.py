"""Where each element of a parameter lives. Each engine adds a layout here, never an update rule."""

from collections.abc import Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from muon_dist.entry import Entry
from muon_dist.exchange import Peers
from muon_dist.layouts import deepspeed, dtensor, fsdp1
from muon_dist.layouts.placed import Placed, flat_member


def full_shapes(model: nn.Module) -> dict[Tensor, tuple[int, ...]]:
    """Each parameter's shape before any engine flattened or sharded it."""
    pieces = fsdp1.pieces(model)
    return {p: pieces[p].shape if p in pieces else full_shape(p) for p in model.parameters()}


def full_shape(param: Tensor, name: str = "a parameter") -> tuple[int, ...]:
    """The same, for a parameter that comes without its model."""
    fsdp1.refuse_unknown(param, name)
    return deepspeed.full_shape(param)


def locate(
    tensors: Sequence[Tensor], entries: Sequence[Entry], pieces: dict[Tensor, fsdp1.Piece]
) -> list[Placed]:
    """Describe the tensors that are now in the group which was built from `entries`."""
    known = {entry.param: entry for entry in entries}
    if all(tensor in known for tensor in tensors):
        return [_place(tensor, known[tensor], pieces) for tensor in tensors]
    partitions = [placed for t in tensors if (placed := deepspeed.place(t, entries))]
    if partitions:
        return partitions
    # Swapped one for one, as by Accelerate or DeepSpeed's stage 0, which drops frozen ones.
    if len(tensors) != len(entries):
        entries = [entry for entry in entries if entry.param.requires_grad]
    if len(tensors) != len(entries):
        raise ValueError(
            f"a group made of {len(known)} parameters now holds {len(tensors)} tensors in a "
            "layout that Muon does not know. To add parameters, use add_param_group"
        )
    return [_place(t, entry, pieces) for t, entry in zip(tensors, entries, strict=True)]


def _place(tensor: Tensor, entry: Entry, pieces: dict[Tensor, fsdp1.Piece]) -> Placed:
    if tensor in pieces:
        return fsdp1.place(tensor, entry, pieces[tensor])
    shape = full_shape(tensor, entry.name)
    if shape != entry.shape:
        raise ValueError(
            f"{entry.name} had the shape {entry.shape} when the optimizer was built and now has "
            f"{shape}, in a layout that Muon does not know"
        )
    if dtensor.is_dtensor(tensor):
        return dtensor.place(tensor, entry)
    if shape != tensor.shape:  # a zero.Init stand-in, until DeepSpeed brings its partitions
        return Placed(tensor, [(entry, ())], "zero.Init", tensor.device, stateless=True)
    master = tensor is not entry.param and not isinstance(tensor, nn.Parameter)
    members = [flat_member(entry, 0, prod(shape))]
    return Placed(tensor, members, "whole", tensor.device, master=master)


def verify(placed: Placed) -> None:
    """The checks that are too slow or too early for `locate`; run once, at set-up."""
    for entry, _ in placed.members:
        deepspeed.refuse_unsupported(entry.param, entry.name)
    name = placed.members[0][0].name
    if dtensor.local(placed.tensor).is_meta:
        raise ValueError(f"{name} is still on the meta device")
    if not placed.tensor.is_floating_point():
        raise ValueError(f"{name} is {placed.tensor.dtype}, and Muon needs real floating point")
    if placed.process_group is not None:
        deepspeed.verify(placed)


def refuse_stale(placed: Sequence[Placed], model: nn.Module | None) -> None:
    """Catch an optimizer that was built before the model's parameters were replaced."""
    if model is None or any(p.master for p in placed):
        return
    current = set(model.parameters())
    if not (idle := [p for p in placed if p.tensor not in current and p.tensor.grad is None]):
        return
    shapes = full_shapes(model)
    untrained = {shapes[p] for p in current - {p.tensor for p in placed} if p.grad is not None}
    for entry in (p.members[0][0] for p in idle):
        if entry.shape in untrained:
            raise ValueError(
                f"{entry.name} was replaced in the model after the optimizer was built, so it "
                "would not be trained: build it after fully_shard, parallelize_module or to_empty"
            )


def peers(
    placed: Sequence[Placed], model: nn.Module | None, given: dist.ProcessGroup | str | None
) -> Peers:
    """The ranks that share these tensors, and the device on which they compute and communicate."""
    group: dist.ProcessGroup | None = None
    if isinstance(given, dist.ProcessGroup):
        group = given
    elif given is None and dist.is_available() and dist.is_initialized():
        engine = next((p.process_group for p in placed if p.process_group is not None), None)
        group = engine or _ddp_group(model) or dist.group.WORLD
    cpu = torch.device("cpu")
    device = next((p.device for p in placed if p.device.type not in ("cpu", "meta")), cpu)
    if device == cpu and group is not None and "cpu:" not in dist.get_backend_config(group):
        device = torch.device("cuda", torch.cuda.current_device())  # offloaded, under NCCL
    if group is not None and dist.get_world_size(group) == 1:
        group = None
    return Peers(group, device)


def _ddp_group(model: nn.Module | None) -> dist.ProcessGroup | None:
    modules = model.modules() if model is not None else ()
    return next((m.process_group for m in modules if isinstance(m, DistributedDataParallel)), None)
