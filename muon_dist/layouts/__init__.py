"""Where each element of a parameter lives."""

from torch import Tensor, nn


def full_shapes(model: nn.Module) -> dict[Tensor, tuple[int, ...]]:
    """Each parameter's shape before any engine flattened or sharded it."""
    return {p: tuple(getattr(p, "ds_shape", p.shape)) for p in model.parameters()}
