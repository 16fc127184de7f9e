"""Counts a step where operators are dispatched: calls, FLOPs, bytes sent and memory."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Where each product has its left operand. In-place, out= and out_dtype forms share the name.
PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "matmul", "linear", "mkldnn_linear"), 0),
    **dict.fromkeys(("_linear_pointwise", "_mkl_linear"), 0),  # oneDNN's and MKL's
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), 1),
}
CONVOLUTIONS = ("convolution", "_convolution", "mkldnn_convolution", "_convolution_pointwise")


def tensors_in(tree: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            yield leaf._local_tensor if isinstance(leaf, DTensor) else leaf


def storages_in(tree: Any) -> dict[int, torch.UntypedStorage]:
    dense = (tensor for tensor in tensors_in(tree) if type(tensor) is not AsyncCollectiveTensor)
    storages = (tensor.untyped_storage() for tensor in dense if not tensor.is_mkldnn)
    return {id(storage): storage for storage in storages}


def bytes_sent(name: str, arguments: dict[str, Any]) -> float:
    """What a collective must send from this rank to others; sums are priced as on a ring."""
    if name in ("wait_tensor", "barrier", "_wrap_tensor_autograd"):
        return 0
    if "process_group" in arguments:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
    else:
        group = _resolve_process_group(arguments["group_name"])
    ranks, rank = group.size(), group.rank()
    given = next(v for k, v in arguments.items() if k.startswith(("input", "tensor")))
    size, kind = sum(tensor.nbytes for tensor in tensors_in(given)), name.replace("_", "")
    if "alltoall" in kind:
        shares = arguments.get("input_split_sizes") or [t.nbytes for t in tensors_in(given)]
        shares = shares if len(shares) == ranks else [1] * ranks
        return size and size * (1 - shares[rank] / sum(shares))
    others = (ranks - 1) / ranks
    prices = {"allgather": ranks - 1, "allreduce": 2 * others, "reduce": others}
    for key, price in {**prices, "broadcast": others}.items():
        if key in kind:
            return size * price
    raise NotImplementedError(f"the benchmark has no price for the collective {name}")


def _symmetric(out: Tensor) -> bool:
    if out.ndim < 2 or out.shape[-1] != out.shape[-2]:
        return False
    return bool((out - out.mT).float().norm() <= 0.05 * out.float().norm())


class Counter(TorchDispatchMode):
    """Sees the operators on local tensors, views included; DTensors are unwrapped first.

    Scratch is every storage that the step touches but those in `kept`. One that the step did not
    make is a persistent buffer, and counts from the step's start.
    """

    def __init__(self, kept: Any) -> None:
        super().__init__()
        self.calls = self.flops = self.symmetric_flops = 0
        self.sent = 0.0
        self.dtypes: set[str] = set()  # of the products
        self._kept = storages_in(kept)
        self._sizes: dict[int, int] = {}
        self._held = self._growth = self._peak_growth = 0

    @property
    def scratch(self) -> int:
        return self._held + self._peak_growth

    def run(self, step: Callable[[], object]) -> None:
        """Count `step`. Resizing a storage is no operator, so that is watched by other means."""
        original = torch.UntypedStorage.resize_

        def resize_(storage: torch.UntypedStorage, size: int) -> Any:
            self._track({id(storage): storage}, made=False)
            result = original(storage, size)
            self._track({id(storage): storage}, made=False)
            return result

        with patch.object(torch.UntypedStorage, "resize_", resize_), self:
            step()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented
        self._track(storages_in((args, kwargs)), made=False)
        out = func(*args, **(kwargs or {}))
        self._track(storages_in(out), made=True)
        self.calls += func.namespace != "profiler"
        name = func.overloadpacket.__name__
        if "c10d" in func.namespace:
            names = (argument.name for argument in func._schema.arguments)
            self.sent += bytes_sent(name, dict(zip(names, args, strict=False)))
        elif (position := PRODUCTS.get(name.rstrip("_"))) is not None:
            self._add_product(out, args[position].shape[-1], args[position].dtype)
        elif name in CONVOLUTIONS:  # a 1×1 convolution is a product by way of oneDNN
            self._add_product(out, args[1].shape[1:].numel(), args[0].dtype)
        return out

    def _add_product(self, out: Tensor, inner: int, dtype: torch.dtype) -> None:
        flops = 2 * out.numel() * inner
        self.flops += flops
        self.symmetric_flops += flops * _symmetric(out)
        self.dtypes.add(str(dtype).removeprefix("torch."))

    def _track(self, storages: dict[int, torch.UntypedStorage], made: bool) -> None:
        for key, storage in storages.items():
            if key in self._kept:
                continue
            if key not in self._sizes:
                self._sizes[key] = 0 if made else storage.nbytes()
                self._held += self._sizes[key]
                weakref.finalize(storage, self._release, key)
            self._growth += storage.nbytes() - self._sizes[key]
            self._sizes[key] = storage.nbytes()
        self._peak_growth = max(self._peak_growth, self._growth)

    def _release(self, key: int) -> None:
        self._growth -= self._sizes.pop(key)
