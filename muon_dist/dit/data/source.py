"""One interface to every kind of data: examples by split and index, with no state."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from muon_dist.dit.data.spec import Spec
from muon_dist.dit.data.tokens import Decoder, decode

Split = Literal["train", "validation", "test"]
HELD_OUT = 1 / 16  # the share of objects in each of validation and test


@dataclass(frozen=True)
class Batch:
    """B examples, padded to N tokens."""

    tokens: Tensor  # (B, N, channels) float32, zero where padded
    coords: Tensor  # (B, N, 3) int64, in [0, spec.side)
    mask: Tensor | None  # (B, N) bool, True for real tokens; None unless the data is sparse
    images: Tensor  # (B, image_channels, S, S) float32 in [0, 1], zero off the object
    condition: Tensor  # `images` itself, or the frozen encoder's (B, M, feature_dim) float32


class Store(Protocol):
    """Objects and their views, read one at a time. Each kind of data implements this."""

    @property
    def names(self) -> Sequence[str]:
        """One per object. The name alone decides its split."""

    @property
    def spec(self) -> Spec: ...

    def views(self, item: int) -> int:
        """How many images the object has."""

    def image(self, item: int, view: int) -> np.ndarray:
        """(image_channels, S, S) uint8."""

    def tokens(self, item: int, view: int) -> tuple[np.ndarray, np.ndarray]:
        """The shape that goes with that image: (N, channels) tokens and (N, 3) coordinates."""


@dataclass(frozen=True)
class Source:
    """A store, split by object and served in batches."""

    store: Store
    spec: Spec
    splits: dict[Split, list[int]]
    decoder: Decoder | None = None
    encoder: Callable[[Tensor], Tensor] | None = None

    def size(self, split: Split) -> int:
        """The number of objects in the split, which is at least one."""
        return len(self.splits[split])

    def batch(self, split: Split, indices: Sequence[int], seed: int = 0) -> Batch:
        """Examples from the split's endless stream, as a pure function of the arguments.

        Each run of `size(split)` indices meets every object once, in an order drawn from the
        seed, and an object's views take turns. So a job's data position is one integer, and
        ranks may share the indices out in any way.
        """
        pairs = self.pairs(split, indices, seed)
        images = self.images(pairs)
        return Batch(*self.tokens(pairs), images, self.encoder(images) if self.encoder else images)

    def pairs(self, split: Split, indices: Sequence[int], seed: int = 0) -> list[tuple[int, int]]:
        """The (object, view) of each example."""
        items, pairs = self.splits[split], []
        for index in indices:
            epoch, place = divmod(int(index), len(items))
            item = items[_order(len(items), seed, epoch)[place]]
            turn = epoch + _hash(f"{seed}/{self.store.names[item]}")
            pairs.append((item, turn % self.store.views(item)))
        return pairs

    def tokens(self, pairs: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor, Tensor | None]:
        """Tokens, coordinates and mask, as in a `Batch`."""
        shapes = [self.store.tokens(*pair) for pair in pairs]
        tokens, coords = (
            pad_sequence([torch.from_numpy(array) for array in arrays], batch_first=True)
            for arrays in zip(*shapes, strict=True)
        )
        if self.spec.kind != "sparse":
            return tokens, coords, None
        lengths = torch.tensor([len(values) for values, _ in shapes])
        return tokens, coords, torch.arange(tokens.shape[1]) < lengths[:, None]

    def images(self, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return torch.from_numpy(np.stack([self.store.image(*pair) for pair in pairs])) / 255

    @property
    def decodable(self) -> bool:
        """Whether tokens can become shapes: latents need the user's decoder."""
        return self.spec.kind == "grid" or self.decoder is not None

    def decode(self, tokens: Tensor, coords: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, R, R, R) signed-distance grids on the CPU, negative inside, indexed x, y (up), z."""
        return decode(self.spec, tokens, coords, mask, self.decoder)


def split_objects(names: Sequence[str]) -> dict[Split, list[int]]:
    """Deal objects by a hash of their names, so that adding files moves none of the others.

    Only a split that would be empty departs from that: it borrows one object from the largest
    split, or shares one if there are fewer than three objects in all.
    """
    draws = [_hash(name) / 2**64 for name in names]
    splits: dict[Split, list[int]] = {"train": [], "test": [], "validation": []}
    for item in sorted(range(len(names)), key=draws.__getitem__, reverse=True):
        draw = draws[item]
        split: Split = "test" if draw < HELD_OUT else "validation"
        splits["train" if draw >= 2 * HELD_OUT else split].append(item)
    for items in splits.values():
        if not items:
            donor = max(reversed(splits.values()), key=len)
            items.append(donor.pop() if len(donor) > 1 else donor[0])
    return splits


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], "big")


@lru_cache(maxsize=8)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(_hash(f"{seed}/{epoch}")).permutation(count)
