"""FSDP1 with `use_orig_params=True`: parameters are 1-D pieces of a flat one, cut anywhere."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from muon_dist.entry import Entry
from muon_dist.layouts.placed import Placed, flat_member


class Piece(NamedTuple):
    shape: tuple[int, ...]
    start: int
    stop: int


def pieces(model: nn.Module | None) -> dict[Tensor, Piece]:
    """What each of FSDP1's parameters is a piece of; only the wrappers know."""
    found = {}
    wrappers = [vars(m) for m in (model.modules() if model is not None else ())]
    handles = {wrapper.get("_handle") for wrapper in wrappers}
    # After a forward pass an inner wrapper also knows the root, if that is outside `model`.
    for order in {wrapper.get("_exec_order_data") for wrapper in wrappers}:
        handles.update(getattr(order, "all_handles", ()))
    for handle in handles:
        flat: Any = getattr(handle, "flat_param", None)
        if flat is None:
            continue
        refuse_flat(flat)
        if any(extension is not None for extension in flat._param_extensions):
            raise ValueError("FSDP1 over tensor parallelism is not supported: use fully_shard")
        for param, shape, info in zip(
            flat._params,
            flat._shapes,
            flat._shard_param_infos,
            strict=True,
        ):
            start = info.intra_param_start_idx if info.in_shard else 0
            found[param] = Piece(tuple(shape), start, start + (info.numel_in_shard or 0))
    return found


def refuse_flat(tensor: Any) -> None:
    if getattr(tensor, "_is_flat_param", False) and tensor._params is None:
        raise ValueError(
            "FSDP has flattened the weights, which hides their matrices: wrap the model with "
            "use_orig_params=True (fsdp_use_orig_params: true in Accelerate and Trainer)"
        )


def refuse_unknown(tensor: Tensor, name: str) -> None:
    """For a tensor that no known wrapper describes."""
    refuse_flat(tensor)
    if getattr(tensor, "_fsdp_flattened", False):
        raise ValueError(
            f"{name} is a piece of an FSDP flat parameter, and only the wrapper knows its shape: "
            "use Muon(model) on the wrapped model, or pass that as model= beside your groups"
        )


def place(tensor: Tensor, entry: Entry, piece: Piece) -> Placed:
    if tensor.numel() != piece.stop - piece.start:
        raise ValueError(f"{entry.name} is not sharded now: step outside summon_full_params")
    return Placed(
        tensor,
        [flat_member(entry, piece.start, piece.stop)],
        "FSDP1",
        tensor.device,
        adam_keys=True,
        stateless=piece.start == piece.stop,
    )
