"""What the optimizer knows of a parameter, whichever way an engine lays it out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import sqrt

from torch import Tensor

from muon_dist.geometry import Box, matrix_boxes

SCALES: dict[str, Callable[[int, int], float]] = {  # of (outputs, inputs)
    "match_rms_adamw": lambda r, c: 0.2 * sqrt(max(r, c)),
    "original": lambda r, c: sqrt(max(1, r / c)),
    "spectral": lambda r, c: sqrt(r / c),
    "none": lambda r, c: 1.0,
}


@dataclass(eq=False)
class Entry:
    """A parameter's whole shape, and which matrices it is."""

    param: Tensor  # the model's own; an engine may put copies or partitions in its group
    name: str
    shape: tuple[int, ...]
    use_muon: bool
    split: tuple[int, ...] = ()  # block sizes along the outputs
    stacked: bool = False
    transposed: bool = False
    reason: str = ""

    @cached_property
    def boxes(self) -> list[Box]:
        if not self.use_muon or 0 in self.shape:
            return []
        return matrix_boxes(self.shape, self.split, self.stacked, self.transposed)

    def scale(self, adjust_lr_fn: str, box: Box) -> float:
        sides = (box.cols, box.rows) if self.transposed else (box.rows, box.cols)
        return SCALES[adjust_lr_fn](*sides)
