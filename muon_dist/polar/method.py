"""Which polynomials to apply in which arithmetic, and what that costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

from muon_dist.polar.schedule import DEFAULT, JORDAN, Stage, horner

Coefficients = Sequence[float] | Sequence[Sequence[float]]

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Method:
    """A resolved choice of `coefficients`, `steps` and `dtype`."""

    polynomials: tuple[tuple[float, ...], ...] | None  # None: the tuned default
    dtype: torch.dtype

    @classmethod
    def of(
        cls,
        coefficients: Coefficients | None,
        steps: int | None,
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> "Method":
        """Check the arguments of `orthogonalize`, and fill in the defaults for `device`."""
        if dtype is None:
            dtype = torch.float16 if device.type == "cuda" else torch.float32
        if dtype not in DTYPES:
            raise ValueError(f"The Newton–Schulz dtype must be one of {DTYPES}, not {dtype!r}.")
        if steps is not None and not (_is_number(steps, Integral) and steps >= 1):
            raise ValueError(f"Newton–Schulz steps must be a positive integer, not {steps!r}.")
        # The tuned polynomials are too steep for the eight bits of bfloat16.
        if coefficients is None and steps is None and dtype != torch.bfloat16:
            return cls(None, dtype)
        return cls(_polynomials(JORDAN if coefficients is None else coefficients, steps), dtype)

    @property
    def wire(self) -> torch.dtype:
        """What ranks exchange. Unnormalized values need more range than float16 has."""
        return torch.bfloat16 if self.dtype == torch.float16 else self.dtype

    @property
    def stages(self) -> tuple[Stage, ...]:
        return DEFAULT if self.polynomials is None else tuple(map(horner, self.polynomials))

    @property
    def slots(self) -> int:
        """How many n×n matrices are alive at once. A float32 Gram matrix takes two halves."""
        return max(3, *(1 + len(stage.products) for stage in self.stages))

    def flops(self, rows: int, cols: int) -> int:
        """The FLOPs for one matrix, with a symmetric product at half the price of a dense one."""
        n, m = sorted((rows, cols))
        products = sum(bool(p.alpha) for stage in self.stages for p in stage.products)
        return 3 * len(self.stages) * n * n * m + products * n**3

    def scratch_bytes(self, rows: int, cols: int) -> int:
        """An upper estimate of the temporaries for one matrix, beside the matrix itself."""
        n, m = sorted((rows, cols))
        copies = 1 if self.dtype.itemsize == 2 else 2  # a CPU transposes a tall matrix once
        return (copies * n * m + (self.slots + copies - 1) * n * n) * self.dtype.itemsize


def _is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_polynomial(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(_is_number(c) and math.isfinite(c) for c in value)
    )


def _polynomials(given: Any, steps: int | None) -> tuple[tuple[float, ...], ...]:
    if hasattr(given, "tolist"):  # an array or a tensor
        given = given.tolist()
    if _is_polynomial(given):
        given = [given] * (steps or 5)
    if not (isinstance(given, list | tuple) and given and all(map(_is_polynomial, given))):
        raise ValueError(
            "Newton–Schulz coefficients must be the finite coefficients of x, x³, x⁵, ..., such as "
            f"{JORDAN}, or a list of these with one for each step, not {given!r}."
        )
    if steps not in (None, len(given)):
        raise ValueError(
            f"{len(given)} Newton–Schulz polynomials were given for {steps} steps. "
            "A list has one for each step, so leave the steps out."
        )
    return tuple(tuple(map(float, polynomial)) for polynomial in given)
