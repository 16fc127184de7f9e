"""DTensors: FSDP2, HSDP, tensor and expert parallelism, and FSDP2 over any of them."""

from math import prod
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from muon_dist.entry import Entry
from muon_dist.geometry import grid_fragment
from muon_dist.layouts.placed import Placed

LOCAL = attrgetter("_local_tensor")


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's part, without the tens of microseconds that `to_local` spends in dispatch."""
    return getattr(tensor, "_local_tensor", tensor)


def place(tensor: Any, entry: Entry) -> Placed:
    mesh, layout = tensor.device_mesh, ", ".join(map(str, tensor.placements))
    device = local(tensor).device
    if device.type != mesh.device_type and mesh.device_type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Placed(tensor, [(entry, ())], "on other ranks", device)
    axes: list[list[tuple[int, int, int]]] = [[] for _ in entry.shape]
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            factor = getattr(placement, "split_factor", 1)
            axes[placement.dim].append((factor, mesh.size(axis), coordinate[axis]))
        elif not placement.is_replicate():
            raise ValueError(f"{entry.name} has the placement {placement!r}, which is no shard")
    held = [_held([range(size)], cuts) for size, cuts in zip(entry.shape, axes, strict=True)]
    sizes, found = tuple(sum(map(len, runs)) for runs in held), tuple(local(tensor).shape)
    if sizes != found and not (0 in sizes and 0 in found):
        raise ValueError(
            f"{entry.name} should have a local shape of {sizes} under ({layout}), but has {found}"
        )
    fragment = grid_fragment(entry.shape, entry.stacked, held)
    return Placed(tensor, [(entry, fragment)], f"DTensor({layout})", device)


def _held(runs: list[range], axes: list[tuple[int, int, int]]) -> list[range]:
    """The indices of one dimension that are left after each (split factor, size, coordinate)."""
    if not axes:
        return runs
    (factor, size, index), later = axes[0], axes[1:]
    if factor > 1 and factor == prod(size for _, size, _ in later):
        return _chunk(_held(runs, later), size, index)  # FSDP2 cuts what TP has left it
    blocks = (_chunk(runs, factor, block) for block in range(factor))
    return _held([run for block in blocks for run in _chunk(block, size, index)], later)


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """As `torch.chunk` would cut the indices in `runs`; the last chunks may be empty."""
    size = -(-sum(map(len, runs)) // count)
    start, kept = index * size, []
    for run in runs:
        kept.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in kept if run]


def odd_placements(tensor: Any) -> tuple[Any, ...] | None:
    """The gradient's placements, where they are not the parameter's (`Partial`, under TP)."""
    if not is_dtensor(tensor) or tensor.grad is None:
        return None
    return None if tensor.grad.placements == tensor.placements else tensor.grad.placements


def local_gradient(tensor: Any, usual: tuple[Any, ...] | None) -> Tensor | None:
    """The local gradient, laid out like the parameter; `.grad` stays as it is.

    Where gradients `usual`ly need a reduction, a rank that has none still takes part in it.
    """
    grad = tensor.grad
    if grad is None:
        if usual is not None:
            from torch.distributed.tensor import zeros

            mesh = tensor.device_mesh
            none = zeros(tensor.shape, dtype=tensor.dtype, device_mesh=mesh, placements=usual)
            none.redistribute(mesh, tensor.placements)
        return None
    if grad._spec is not tensor._spec and grad._spec.placements != tensor._spec.placements:
        grad = grad.redistribute(tensor.device_mesh, tensor.placements)
    piece = grad._local_tensor
    return piece if type(piece) is Tensor or not hasattr(piece, "wait") else piece.wait()
