"""Rectangles: the one language in which layouts, matrices and buffers are described.

A parameter is read as a *plane*: its first dimension (its first two, if it stacks matrices) by all
the others. A logical matrix is a box in that plane, and so is each part of it that a rank holds.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple


class Box(NamedTuple):
    """A rectangle in a parameter's plane."""

    row: int
    col: int
    rows: int
    cols: int

    @property
    def numel(self) -> int:
        return self.rows * self.cols


class Region(NamedTuple):
    """A rectangle in flat memory: `rows` runs of `cols` elements, `stride` apart."""

    offset: int
    rows: int
    cols: int
    stride: int

    @property
    def numel(self) -> int:
        return self.rows * self.cols

    @property
    def end(self) -> int:
        return self.offset + (self.rows - 1) * self.stride + self.cols

    @property
    def dense(self) -> bool:
        return self.rows == 1 or self.stride == self.cols


class Part(NamedTuple):
    """A box, and where its first element and its rows lie in some flat memory."""

    box: Box
    offset: int
    stride: int

    def region(self, inner: Box) -> Region:
        """The memory of a box inside this one."""
        skip = (inner.row - self.box.row) * self.stride + inner.col - self.box.col
        return Region(self.offset + skip, inner.rows, inner.cols, self.stride)


Fragment = tuple[Part, ...]
"""All that one rank holds of one parameter, in row-major order."""


def plane(shape: Sequence[int], stacked: bool) -> tuple[int, int]:
    lead = 1 + stacked
    return prod(shape[:lead]), prod(shape[lead:])


def matrix_boxes(
    shape: Sequence[int], split: Sequence[int], stacked: bool, transposed: bool
) -> list[Box]:
    """The logical matrices of a weight whose outputs come in blocks of the sizes in `split`."""
    rows, cols = plane(shape[stacked:], False)
    unit = cols // sum(split) if transposed else 1
    boxes = []
    for index in range(shape[0] if stacked else 1):
        start = 0
        for size in split:
            if transposed:
                boxes.append(Box(index * rows, start * unit, rows, size * unit))
            else:
                boxes.append(Box(index * rows + start, 0, size, cols))
            start += size
    return boxes


def flat_fragment(shape: Sequence[int], stacked: bool, start: int, stop: int) -> Fragment:
    """Elements [start, stop) of the flattened parameter: whole rows between two cut ones."""
    _, cols = plane(shape, stacked)
    parts, at = [], start
    while at < stop:
        row, col = divmod(at, cols)
        if col or stop - at < cols:
            box = Box(row, col, 1, min(cols - col, stop - at))
        else:
            box = Box(row, 0, (stop - at) // cols, cols)
        parts.append(Part(box, at - start, cols))
        at += box.numel
    return tuple(parts)


def grid_fragment(shape: Sequence[int], stacked: bool, held: Sequence[Sequence[range]]) -> Fragment:
    """A dense local tensor that keeps the index ranges `held[dim]` of each dimension."""
    lead = 1 + stacked
    rows, cols = _flatten(shape[:lead], held[:lead]), _flatten(shape[lead:], held[lead:])
    width = sum(map(len, cols))
    parts, top = [], 0
    for r in rows:
        left = 0
        for c in cols:
            parts.append(Part(Box(r.start, c.start, len(r), len(c)), top * width + left, width))
            left += len(c)
        top += len(r)
    return tuple(parts)


def _flatten(shape: Sequence[int], held: Sequence[Sequence[range]]) -> list[range]:
    """The held indices of several dimensions, as ranges along the one that they flatten into."""
    flat, inner = [range(1)], 1
    for size, runs in zip(reversed(shape), reversed(held), strict=True):
        if flat == [range(inner)]:
            flat = [range(r.start * inner, r.stop * inner) for r in runs if r]
        else:
            starts = [i * inner for r in runs for i in r]
            flat = [range(s + f.start, s + f.stop) for s in starts for f in flat]
        inner *= size
    return [f for f in flat if f]


def overlaps(fragment: Fragment, box: Box) -> Iterator[tuple[Part, Box]]:
    """Each part of a fragment that meets a box, with the rectangle that they share."""
    first = bisect_right(fragment, box.row, key=lambda part: part.box.row + part.box.rows)
    for index in range(first, len(fragment)):
        part = fragment[index]
        held = part.box
        if held.row >= box.row + box.rows:
            return
        row, col = max(held.row, box.row), max(held.col, box.col)
        rows = min(held.row + held.rows, box.row + box.rows) - row
        cols = min(held.col + held.cols, box.col + box.cols) - col
        if cols > 0:
            yield part, Box(row, col, rows, cols)


def fragment_numel(fragment: Fragment) -> int:
    return sum(part.box.numel for part in fragment)
