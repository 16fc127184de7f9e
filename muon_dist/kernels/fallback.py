"""How a kernel earns its place: it must run and agree with its torch twin on first use.

A Triton kernel can fail in ways that no test here foresees (no compiler, an old driver, a new
chip). Training should then be slower, not stopped or wrong.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

logger = logging.getLogger("muon_dist")

_verdicts: dict[str, str | None] = {}


def trusted(name: str, probe: Callable[[], object]) -> bool:
    """Say whether the kernel called `name` may be used, running `probe` the first time only.

    `probe` imports the kernel, runs it on tensors of its own and raises if anything is amiss.
    Put in `name` whatever selects another compiled kernel, such as the device and the dtype.
    """
    if name not in _verdicts:
        try:
            probe()
        except torch.OutOfMemoryError:
            raise  # no verdict on the kernel, and the twin would need the memory too
        except Exception as error:
            _verdicts[name] = reason = f"{type(error).__name__}: {error}"
            logger.warning("Kernel %s gives way to its slower torch twin. %s", name, reason)
        else:
            _verdicts[name] = None
    return _verdicts[name] is None


def verdicts() -> dict[str, str | None]:
    """Return each kernel tried so far, with None if it is in use or else the reason why not."""
    return dict(_verdicts)


def require_agreement(kernel: Tensor, twin: Tensor, tolerance: float) -> None:
    """Raise unless `kernel` is within `tolerance` of `twin`, relative to the twin's peak."""
    error = ((kernel.double() - twin.double()).abs().max() / twin.abs().max()).item()
    if not error <= tolerance:  # NaN fails too
        raise ArithmeticError(f"it differs from its twin by {error:.2g}, over {tolerance:.2g}")
