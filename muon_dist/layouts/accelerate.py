"""Accelerate, and so Trainer, builds the optimizer on the whole model and shards it afterwards."""

import sys
from collections.abc import Sequence

from muon_dist.layouts.dtensor import is_dtensor
from muon_dist.layouts.placed import Placed


def about_to_shard(placed: Sequence[Placed]) -> bool:
    """Whether FSDP2 is yet to replace these tensors.

    `prepare` first moves `state_dict()` to the GPU, where whole-size state would not fit.
    """
    module = sys.modules.get("accelerate.state")
    plugin = module.AcceleratorState._shared_state.get("fsdp_plugin") if module else None
    return getattr(plugin, "fsdp_version", 1) == 2 and not any(
        is_dtensor(p.tensor) or p.tensor.grad is not None for p in placed
    )
