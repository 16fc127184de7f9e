"""DeepSpeed: ZeRO swaps a group's parameters for flat float32 partitions of them.

All that is read here is private to DeepSpeed, so `verify` checks the result against the weights.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muon_dist.entry import Entry
from muon_dist.geometry import fragment_numel
from muon_dist.layouts.placed import Placed, flat_member


def full_shape(param: Tensor) -> tuple[int, ...]:
    """Under `zero.Init` a parameter is an empty stand-in."""
    return tuple(getattr(param, "ds_shape", param.shape))


def refuse_unsupported(param: Any, name: str) -> None:
    """Name the modes in which we could not give the single-process update."""
    engine = getattr(param, "_z3_optimizer", None) or getattr(param, "_zero_optimizer", None)
    if getattr(param, "allreduce", True) is False:
        mode = "MoE (expert-parallel groups)"
    elif getattr(param, "tensor_model_parallel", False) or getattr(param, "model_parallel", False):
        mode = "tensor parallelism"
    elif any(getattr(engine, flag, False) for flag in ("swap_optimizer", "params_in_nvme_and_cpu")):
        mode = "NVMe offload"
    elif getattr(engine, "zenflow", False):
        mode = "ZenFlow"
    elif getattr(engine, "offload_optimizer", False) and engine.partial_offload != 1:  # type: ignore[union-attr]
        mode = "partial offload (offload_optimizer.ratio below 1)"
    elif hasattr(param, "_dp_group") and getattr(param, "use_muon", False):
        raise ValueError(
            f"{name} has a `use_muon` attribute, so DeepSpeed would orthogonalize its gradient "
            'itself: delete the attribute, and the "optimizer" block of the DeepSpeed config'
        )
    else:
        return
    raise ValueError(f"DeepSpeed's {mode} is not supported by Muon, and {name} uses it")


def place(partition: Tensor, entries: Sequence[Entry]) -> Placed | None:
    """Describe a ZeRO partition of the group with these entries, if it is one."""
    params: dict[Any, Entry] = {entry.param: entry for entry in entries}
    engine = next((e for p in params if (e := getattr(p, "_z3_optimizer", None))), None)
    members = []
    if engine is not None:  # stage 3: an equal slice of every parameter in a sub-group
        index = [flat is partition for flat in engine.fp32_partitioned_groups_flat].index(True)
        offset, layout = 0, "ZeRO-3"
        for param in engine.fp16_groups[index]:
            group, size = param.ds_process_group, param.partition_numel()
            start = dist.get_rank(group) * size
            members.append(flat_member(params[param], start, start + size, offset))
            offset += size
    else:  # stages 1 and 2: one range of a flat buffer, of which the parameters are views
        size, layout = partition.numel(), "ZeRO-1/2"
        for param, entry in params.items():
            if hasattr(param, "_dp_group"):
                group = param._dp_group
                start = dist.get_rank(group) * size - param.storage_offset()
                members.append(flat_member(entry, start, start + size))
    if not members:
        return None
    device = members[0][0].param.device
    group = dist.group.WORLD if group is None else group
    return Placed(partition, members, layout, device, group, master=True, adam_keys=True)


def verify(placed: Placed) -> None:
    """Check that each fragment of a partition rounds to the weights that we take it for."""
    for entry, fragment in placed.members:
        if not fragment:
            continue
        param: Any = entry.param
        first, count = fragment[0], fragment_numel(fragment)
        if hasattr(param, "ds_tensor"):
            weights = param.ds_tensor[:count]
        else:
            weights = param.reshape(-1)[first.box.row * first.stride + first.box.col :][:count]
        master = placed.tensor.reshape(-1)[first.offset :][:count].to(weights)
        if not torch.allclose(master, weights, rtol=0.01, atol=1e-6, equal_nan=True):
            raise ValueError(
                f"DeepSpeed's master copy of {entry.name} differs from the model's weights. "
                "Either they were overwritten after deepspeed.initialize, where DeepSpeed would "
                "discard the change, or this DeepSpeed release lays its partitions out in a new way"
            )
