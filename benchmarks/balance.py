"""How evenly the planner spreads TRELLIS.2's products at full size, with no ranks started."""

import torch

from benchmarks.shapes import blocks_of
from muon_dist.entry import Entry
from muon_dist.forecast import forecast


def measure(split: bool) -> dict[int, float]:
    """The busiest rank's products, summed over the buckets, over the mean; by number of ranks."""
    shapes = [shape for block in blocks_of("trellis2", None, None, split) for shape in block]
    entries = [Entry(torch.empty(0), "", shape, True, shape[:1]) for shape in shapes]
    group = dict.fromkeys(("ns_coefficients", "ns_steps", "ns_dtype"))
    return {ranks: forecast([(group, entries)], ranks, ranks).imbalance for ranks in (8, 64)}


def describe(loads: dict[int, float]) -> str:
    figures = ", ".join(f"{load:.2f} at {ranks} ranks" for ranks, load in loads.items())
    return figures and (
        "The busiest rank's products, summed over buckets, over the mean (TRELLIS.2 at full size, "
        f"as planned for FSDP2 on GPUs): {figures}."
    )
