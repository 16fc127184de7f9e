"""A frozen DINOv2 as the condition."""

import hashlib
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from muon_dist.dit.data.cache import cached
from muon_dist.dit.errors import InputError

MIN_SIDE = 112  # smaller views are enlarged, to give the encoder 8 × 8 patches
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Encoder:
    """Framed images to feature tokens, each computed once if there is a cache folder."""

    def __init__(self, name: str, cache: Path | None, device: torch.device | str = "cpu") -> None:
        try:
            from transformers import AutoConfig, AutoModel
        except ImportError as error:
            raise InputError("data.encoder needs transformers: install muon-dist[hf]") from error
        name = str(Path(name).expanduser())
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if not config.model_type.startswith("dinov2"):
                raise ValueError(f"it is a {config.model_type} model, not a DINOv2")
            model = AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        except Exception as error:  # the hub, the file system and safetensors each have their own
            cause = " ".join(str(error).split())
            raise InputError(f"cannot load the encoder {name}: {cause}") from error
        # Bump the prefix when `_encode` changes. The name is left out: weights can change under it.
        digest = hashlib.sha256(b"1" + config.to_json_string().encode())
        for weight in model.float().state_dict().values():
            digest.update(weight.numpy().tobytes())
        self.model, self.cache, self.digest = model.eval().to(device), cache, digest.digest()
        self.width: int = config.hidden_size

    def __call__(self, images: Tensor) -> Tensor:
        """(B, channels, S, S) to (B, M, width) on the CPU."""
        return torch.from_numpy(np.stack([self._features(image) for image in images])).float()

    def _features(self, image: Tensor) -> np.ndarray:
        if self.cache is None:
            return self._encode(image)
        key = self.digest + image.numpy().tobytes()
        return cached(self.cache, key, lambda: self._encode(image))

    @torch.no_grad()
    def _encode(self, image: Tensor) -> np.ndarray:
        """One image at a time, so that its features never depend on the rest of a batch."""
        patch, device = self.model.config.patch_size, self.model.device
        side = patch * math.ceil(max(image.shape[-1], MIN_SIDE) / patch)
        rgb = interpolate(image[None, :-1], side, mode="bicubic").clamp(0, 1)  # on black
        with torch.autocast(device.type, enabled=False):
            tokens = self.model(((rgb - MEAN) / STD).to(device)).last_hidden_state[0]
        return tokens.half().cpu().numpy()
