"""Tile sizes of the symmetric kernel: a committed table, so that a rerun gives the same bits."""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    side: int  # of an output tile
    depth: int  # of one step along k
    warps: int
    stages: int  # of the load pipeline


# (major compute capability, bytes per element) -> (smallest n, tiles), ascending.
# These rows compile without spills but have not been timed: benchmarks/tune_tiles.py does that.
TABLE: dict[tuple[int, int], tuple[tuple[int, Tiles], ...]] = {
    (8, 2): ((0, Tiles(64, 32, 4, 3)), (512, Tiles(128, 32, 8, 4))),
    (9, 2): ((0, Tiles(64, 64, 4, 3)), (512, Tiles(128, 64, 8, 3))),
    (8, 4): ((0, Tiles(64, 16, 8, 2)),),
}


def tiles_for(n: int, dtype: torch.dtype, device: torch.device) -> Tiles:
    """Look up n×n outputs. Other chips take Ampere's rows, which need the least shared memory."""
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 8
    rows = TABLE.get((major, dtype.itemsize), TABLE[8, dtype.itemsize])
    return next(tiles for smallest, tiles in reversed(rows) if n >= smallest)
