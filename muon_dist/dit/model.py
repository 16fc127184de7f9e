"""An image-conditioned diffusion transformer over the tokens of a 3-D shape.

The blocks have TRELLIS.2's layout: self-attention and an MLP under one shared adaLN, with
cross-attention to image tokens between them, and normalized queries and keys.
"""

import math
import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from muon_dist.dit.config import Config, ModelConfig
from muon_dist.dit.data import Spec

TIME_FEATURES = 256


class HeadRMSNorm(nn.Module):
    """QK-norm with a gain for each head, which keeps attention logits bounded."""

    def __init__(self, heads: int, size: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(heads, size))

    def forward(self, x: Tensor) -> Tensor:  # (B, heads, N, size)
        return (F.rms_norm(x.float(), x.shape[-1:], eps=1e-6) * self.gamma[:, None]).to(x.dtype)


class Attention(nn.Module):
    """Self-attention, or cross-attention if `context_width` is given."""

    def __init__(self, width: int, heads: int, context_width: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        if context_width is None:
            self.to_qkv = nn.Linear(width, 3 * width)
        else:
            self.to_q = nn.Linear(width, width)
            self.to_kv = nn.Linear(context_width, 2 * width)
        self.q_rms_norm = HeadRMSNorm(heads, width // heads)
        self.k_rms_norm = HeadRMSNorm(heads, width // heads)
        self.to_out = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor | None, mask: Tensor | None) -> Tensor:
        if context is None:
            parts = self.to_qkv(x).chunk(3, dim=-1)
        else:
            parts = (self.to_q(x), *self.to_kv(context).chunk(2, dim=-1))
        q, k, v = (rearrange(part, "b n (h d) -> b h n d", h=self.heads) for part in parts)
        keys = None if mask is None else mask[:, None, None]
        mixed = F.scaled_dot_product_attention(self.q_rms_norm(q), self.k_rms_norm(k), v, keys)
        return self.to_out(rearrange(mixed, "b h n d -> b n (h d)"))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, recompute: bool) -> None:
        super().__init__()
        width, self.recompute = config.width, recompute
        self.modulation = nn.Parameter(torch.empty(6 * width))  # offset from the shared adaLN
        self.self_attn = Attention(width, config.heads)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.cross_attn = Attention(width, config.heads, config.condition_width)
        self.mlp = _mlp(width, config.mlp_width, width, nn.GELU())

    def forward(self, x: Tensor, shared: Tensor, context: Tensor, mask: Tensor | None) -> Tensor:
        modulation = (shared + self.modulation)[:, None]  # (B, 1, 6 width)
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._layers, x, modulation, context, mask, use_reentrant=False)
        return self._layers(x, modulation, context, mask)

    def _layers(
        self, x: Tensor, modulation: Tensor, context: Tensor, mask: Tensor | None
    ) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, dim=-1)
        x = x + gate * self.self_attn(_norm(x) * (1 + scale) + shift, None, mask)
        x = x + self.cross_attn(self.norm2(x.to(self.norm2.weight.dtype)), context, None)
        return x + mlp_gate * self.mlp(_norm(x) * (1 + mlp_scale) + mlp_shift)


class PixelEncoder(nn.Module):
    """Strided convolutions from an image to grid² tokens."""

    def __init__(self, spec: Spec, grid: int, width: int) -> None:
        super().__init__()
        halvings = max(1, round(math.log2(spec.image_size / grid)))
        self.size = grid << halvings
        sizes = [spec.image_channels, *(max(16, width >> i) for i in reversed(range(halvings)))]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(sizes):
            layers += [nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.GELU()]
        self.convs = nn.Sequential(*layers)
        self.pos_embed = nn.Parameter(torch.empty(grid * grid, sizes[-1]))
        self.mlp = _mlp(sizes[-1], 2 * width, width, nn.GELU())

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear", antialias=True)
        features = rearrange(self.convs(2 * images - 1), "b c y x -> b (y x) c")
        return self.mlp(_norm(features) + self.pos_embed)


class DiT(nn.Module):
    """Predicts the flow's target for noisy tokens. `initial_weight` gives its starting values."""

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__()
        model, self.spec, self.autocast = config.model, spec, config.precision == "bfloat16"
        width, context_width = model.width, model.condition_width
        self.t_embedder = _mlp(TIME_FEATURES, width, width, nn.SiLU())
        self.image_encoder = (
            nn.Linear(spec.feature_dim, context_width)
            if spec.feature_dim
            else PixelEncoder(spec, model.image_grid, context_width)
        )
        self.condition_embedder = nn.Linear(context_width, width)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.input_layer = nn.Linear(spec.channels, width)
        self.pos_embed = nn.Embedding(3 * spec.side, width)  # a table for each axis
        recompute = config.activation_checkpointing
        self.blocks = nn.ModuleList(Block(model, recompute) for _ in range(model.depth))
        self.out_layer = nn.Linear(width, spec.channels)

    def forward(
        self,
        tokens: Tensor,  # (B, N, channels)
        time: Tensor,  # (B,), from 0 (clean) to 1 (noise)
        coords: Tensor,  # (B, N, 3)
        mask: Tensor | None,  # (B, N), False where padded
        condition: Tensor,  # images, or a frozen encoder's tokens
        seen: Tensor,  # (B,), 0 where the image is hidden
    ) -> Tensor:
        # Autocast is entered here because DeepSpeed switches off one that surrounds its forward.
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.autocast):
            context = _norm(self.image_encoder(condition)) * seen[:, None, None]
            summary = self.condition_embedder(context.mean(dim=1))
            shared = self.adaLN_modulation(self.t_embedder(_time_features(time)) + summary)
            axes = self.spec.side * torch.arange(3, device=coords.device)
            x = self.input_layer(tokens).float() + self.pos_embed(coords + axes).sum(dim=-2)
            for block in self.blocks:
                x = block(x, shared, context, mask)
            return self.out_layer(_norm(x)).float()


def meta_model(config: Config, spec: Spec | None = None) -> DiT:
    """The model with shapes but no memory. Without a `spec`, it is sized for generated shapes.

    The data decides only the input and output layers, the position table and the image encoder.
    """
    with torch.device("meta"):
        return DiT(config, spec or Spec("grid", 64, 4, 4, 32, 2))


def initial_weight(seed: int, name: str, shape: Sequence[int]) -> Tensor:
    """One parameter's starting value, from its name alone, so that sharding can't change it."""
    if name.endswith(("gamma", "norm2.weight")):
        return torch.ones(*shape)
    if len(shape) == 1 or name.startswith(("adaLN_modulation", "out_layer")):
        return torch.zeros(*shape)
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    std = 0.5 if "pos_embed" in name else math.prod(shape[1:]) ** -0.5
    return torch.from_numpy(random.standard_normal(shape, np.float32)).mul_(std)


def _mlp(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs))


def _norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def _time_features(time: Tensor) -> Tensor:
    rates = torch.logspace(3, -1, TIME_FEATURES // 2, device=time.device)
    angles = time[:, None] * rates
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
