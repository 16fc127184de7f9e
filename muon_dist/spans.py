"""Parts of tensors, in the form that torch's fused optimizers take: dense and full precision."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from muon_dist.geometry import Region

T = TypeVar("T")


class Span(NamedTuple):
    """A region of one of the step's tensors, counted as if that tensor were contiguous."""

    tensor: int
    region: Region
    shape: tuple[int, ...]
    slices: tuple[slice, ...] | None  # where the region is a block, which any memory format has

    @classmethod
    def of(cls, index: int, region: Region, shape: Sequence[int]) -> "Span":
        if region.numel == prod(shape):
            return cls(index, region, tuple(shape), ())
        corners = zip(_unravel(region.offset, shape), _unravel(region.end - 1, shape), strict=True)
        slices = [slice(first, last + 1) for first, last in corners]
        sizes = tuple(max(0, s.stop - s.start) for s in slices)
        if prod(sizes) != region.numel:
            return cls(index, region, (region.rows, region.cols), None)
        last_cut = max(dim for dim, size in enumerate(sizes) if size != shape[dim])
        return cls(index, region, sizes, tuple(slices[: last_cut + 1]))

    def cut(self, tensor: Tensor) -> Tensor:
        """A view; of a copy if the region is no block of a tensor that is not contiguous."""
        if self.slices is not None:
            return tensor[self.slices] if self.slices else tensor
        tensor, region = tensor.contiguous(), self.region
        stride = region.cols if region.dense else region.stride
        return tensor.as_strided(self.shape, (stride, 1), tensor.storage_offset() + region.offset)


def _unravel(offset: int, shape: Sequence[int]) -> list[int]:
    return [offset // prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]


def carve(flat: Tensor, spans: Iterable[Span]) -> list[Tensor]:
    """Dense views of a buffer, one after the other, in the shapes of the spans."""
    views, offset = [], 0
    for span in spans:
        views.append(flat[offset : offset + span.region.numel].view(span.shape))
        offset += span.region.numel
    return views


def bounded(items: Iterable[T], sizes: Iterable[int], limit: int) -> Iterator[list[T]]:
    """Runs of items whose sizes add up to at most `limit`, or a single larger item."""
    run: list[T] = []
    used = 0
    for item, size in zip(items, sizes, strict=True):
        if run and used + size > limit:
            yield run
            run, used = [], 0
        run.append(item)
        used += size
    if run:
        yield run


class Editable:
    """Spans of tensors that a fused optimizer is to change in place.

    Where they are half precision or strided, it changes a copy in `spare`. Half-precision weights
    go there with their compensation added, and what rounding cuts off on the way back is the new
    compensation: together the two are exactly a float32 weight.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        tensors: Sequence[Tensor],
        compensations: Sequence[Tensor | None] | None,
        spare: Callable[[int], Tensor],
    ) -> None:
        for span in spans:
            if span.slices is None and not tensors[span.tensor].is_contiguous():
                raise ValueError(
                    f"a weight of shape {tuple(tensors[span.tensor].shape)} is cut unevenly "
                    "but is not contiguous: call .contiguous() on its data"
                )
        self._views = self._edited = [span.cut(tensors[span.tensor]) for span in spans]
        errors = [compensations[span.tensor] if compensations else None for span in spans]
        self._errors = [s.cut(e) for s, e in zip(spans, errors, strict=True) if e is not None]
        if self._errors or not all(view.is_contiguous() for view in self._views):
            self._edited = carve(spare(sum(span.region.numel for span in spans)), spans)

    def open(self, present: Sequence[bool] | None) -> list[Tensor]:
        edited = keep(self._edited, present)
        if self._edited is not self._views:
            torch._foreach_copy_(edited, keep(self._views, present))
        if self._errors:
            torch._foreach_add_(edited, keep(self._errors, present))
        return edited

    def close(self, present: Sequence[bool] | None) -> None:
        if self._edited is self._views:
            return
        edited, views = keep(self._edited, present), keep(self._views, present)
        torch._foreach_copy_(views, edited)
        if self._errors:
            errors = keep(self._errors, present)
            torch._foreach_copy_(errors, views)
            torch._foreach_sub_(edited, errors)
            torch._foreach_copy_(errors, edited)


def keep(items: list[T], present: Sequence[bool] | None) -> list[T]:
    """The items that are `present`, where None means all."""
    return items if present is None else [x for x, p in zip(items, present, strict=True) if p]


def presence(spans: Sequence[Span], grads: Sequence[Tensor | None]) -> list[bool] | None:
    present = [grads[span.tensor] is not None for span in spans]
    return None if all(present) else present


def cut_gradients(spans: Sequence[Span], grads: Sequence[Tensor | None]) -> list[Tensor]:
    return [span.cut(grad) for span in spans if (grad := grads[span.tensor]) is not None]
