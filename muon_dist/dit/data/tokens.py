"""Volumes to tokens and back."""

import pkgutil
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from muon_dist.dit.data.spec import Spec
from muon_dist.dit.errors import InputError

Decoder = Callable[..., Tensor | np.ndarray]


@cache
def lattice(side: int) -> np.ndarray:
    """(side³, 3) coordinates of a dense volume's tokens, in the order of `patchify`."""
    return np.indices((side,) * 3).reshape(3, -1).T.copy()


def patchify(volume: np.ndarray, patch: int) -> tuple[np.ndarray, np.ndarray]:
    """(C, R, R, R) to tokens (N, C patch³) and their coordinates (N, 3)."""
    pattern = "c (x i) (y j) (z k) -> (x y z) (c i j k)"
    tokens = rearrange(volume, pattern, i=patch, j=patch, k=patch).astype(np.float32)
    return tokens, lattice(volume.shape[-1] // patch)


def token_side(resolution: int, patch: int) -> int:
    if resolution % patch:
        raise InputError(f"data.patch is {patch}, which does not divide the side of {resolution}")
    return resolution // patch


def load_decoder(name: str | None) -> Decoder | None:
    """Import the user's `package.module:function`. The name must come from the user alone."""
    if name is None:
        return None
    try:
        decoder = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the decoder {name!r}: {error}") from error
    if not callable(decoder):
        raise InputError(f"the decoder {name!r} is no function: write package.module:function")
    return decoder


@torch.no_grad()
def decode(
    spec: Spec, tokens: Tensor, coords: Tensor, mask: Tensor | None, decoder: Decoder | None
) -> Tensor:
    """(B, N, C) tokens to (B, R, R, R) signed-distance grids on the CPU."""
    tokens, side, patch = tokens.detach().float(), spec.side, spec.patch
    if spec.kind == "sparse":
        keep = torch.ones_like(coords[..., 0], dtype=torch.bool) if mask is None else mask
        latents: list[tuple] = [(t[k], c[k]) for t, c, k in zip(tokens, coords, keep, strict=True)]
    else:
        pattern = "b (x y z) (c i j k) -> b c (x i) (y j) (z k)"
        volumes = rearrange(tokens, pattern, x=side, y=side, i=patch, j=patch, k=patch)
        if spec.kind == "grid":
            return volumes[:, 0].cpu()
        latents = [(volume,) for volume in volumes]
    if decoder is None:
        raise InputError("latents become shapes only through your decoder: set data.decoder")
    grids = [torch.as_tensor(decoder(*latent)).float().cpu().squeeze() for latent in latents]
    for grid in grids:
        if grid.shape != (len(grids[0]),) * 3:
            raise InputError(f"the decoder returned shape {tuple(grid.shape)}, not (R, R, R)")
    return torch.stack(grids)
