"""From what the user names to what the model takes: a source to train on, or one picture."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from muon_dist.dit.data.archive import FILE_NAME, open_archive
from muon_dist.dit.data.cache import cache_folder
from muon_dist.dit.data.features import Encoder
from muon_dist.dit.data.images import read_image
from muon_dist.dit.data.latents import open_latents, read_latent
from muon_dist.dit.data.procedural import open_procedural
from muon_dist.dit.data.source import Source, Store, split_objects
from muon_dist.dit.data.spec import DataConfig, Spec
from muon_dist.dit.data.tokens import lattice, load_decoder
from muon_dist.dit.errors import InputError


def open_source(config: DataConfig, device: torch.device | str = "cpu") -> Source:
    """Every rank calls this; it never communicates. A frozen encoder runs on `device`."""
    decoder, store = load_decoder(config.decoder), _open_store(config)
    spec, encoder = store.spec, None
    if config.encoder is not None:
        encoder = Encoder(config.encoder, cache_folder(config.cache), device)
        spec = replace(spec, feature_dim=encoder.width)
    return Source(store, spec, split_objects(store.names), decoder, encoder)


def _open_store(config: DataConfig) -> Store:
    if config.path is None:
        return open_procedural(config.objects, config.patch)
    path = Path(config.path).expanduser()
    for archive in (path, path / FILE_NAME):
        if archive.is_file():
            return open_archive(archive, config.patch)
    return open_latents(path, config)


def read_picture(path: Path | str, spec: Spec, encoder: str | None = None) -> tuple[Tensor, Tensor]:
    """A batch of one: the picture framed as in training, and the condition made from it."""
    images = torch.from_numpy(read_image(path, spec.image_size, spec.image_channels))[None] / 255
    return images, images if encoder is None else Encoder(encoder, cache=None)(images)


def sample_coords(spec: Spec, latent: Path | str | None = None) -> Tensor:
    """(1, N, 3) coordinates at which to sample. A sparse model takes them from a latent file."""
    if spec.kind != "sparse":
        return torch.tensor(lattice(spec.side))[None]
    coords = None if latent is None else read_latent(latent)[1]
    if coords is None:
        raise InputError("a sparse model fills given coordinates: name a sparse .npz with --coords")
    return torch.from_numpy(coords)[None]
