"""Optimizer state. It lies like its parameter, so each engine's own checkpoints can reshard it."""

from typing import Any

import torch
from torch import Tensor

from muon_dist.layouts.dtensor import is_dtensor, local
from muon_dist.layouts.placed import Placed

State = dict[str, Any]
MOMENTS = ("exp_avg", "exp_avg_sq", "compensation")


def is_active(tensor: Tensor) -> bool:
    return tensor.requires_grad or tensor.grad is not None


def full_precision(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def conform(state: State, placed: Placed) -> None:
    """Give a tensor's state the keys, dtype and device that a step needs, keeping its values.

    - `exp_avg`: Muon's momentum or AdamW's first moment.
    - `exp_avg_sq`, `step`: AdamW's. Where only the engine wants them, the first takes no memory.
    - `compensation`: what rounding to half precision has so far cut off the weights.
    """
    tensor = placed.tensor
    dtype, device = full_precision(tensor.dtype), local(tensor).device
    wanted = {
        "exp_avg": True,
        "exp_avg_sq": placed.has_adamw,
        "compensation": dtype != tensor.dtype,
    }
    before = state.get("exp_avg_sq")
    for key in MOMENTS:
        value = state.pop(key, None)
        if not wanted[key]:
            continue
        if value is None or local(value).is_meta:
            value = torch.zeros_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
        elif (value.dtype, local(value).device) != (dtype, device):
            value = value.to(device, dtype)
        state[key] = value if local(value).is_contiguous() else value.contiguous()
    step = state.pop("step", 0.0)
    if placed.has_adamw or placed.adam_keys:
        step = 0.0 if getattr(step, "is_meta", False) else step
        state["step"] = torch.as_tensor(step, dtype=torch.float32, device=device)
    if placed.adam_keys and not placed.has_adamw:
        # A new tensor here would make every program bind its views again.
        if before is None or before.device != device or any(before.stride()):
            before = torch.zeros((), dtype=dtype, device=device).expand(tensor.shape)
        state["exp_avg_sq"] = before


def check_saved(state: State, placed: Placed) -> None:
    """Refuse loaded state that is incomplete or does not lie like its tensor."""
    name, tensor = placed.members[0][0].name, placed.tensor
    if not state:
        raise ValueError(
            f"the state of {name} arrived empty. torch unflattens only the keys that an optimizer "
            "already has: call get_state_dict or state_dict() on it before loading"
        )
    for key in ("exp_avg", "exp_avg_sq", "step") if placed.has_adamw else ("exp_avg",):
        if key not in state:
            raise ValueError(f"the saved state of {name} lacks {key}")
    for key in MOMENTS:
        if key in state and _layout(state[key]) != _layout(tensor):
            raise ValueError(
                f"the saved {key} of {name} is {_layout(state[key])}, but the parameter is "
                f"{_layout(tensor)}. To change the sharding, load with torch.distributed.checkpoint"
            )


def _layout(tensor: Any) -> str:
    if not is_dtensor(tensor):
        return f"a tensor of {tuple(tensor.shape)}"
    return f"a DTensor of {tuple(tensor.shape)} with {tuple(local(tensor).shape)} on this rank"
