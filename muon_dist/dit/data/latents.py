"""The user's own VAE latents, as .npz files with their images."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from muon_dist.dit.data.cache import cache_folder, cached
from muon_dist.dit.data.files import find_files, object_name
from muon_dist.dit.data.images import read_image
from muon_dist.dit.data.spec import DataConfig, Spec
from muon_dist.dit.data.tokens import patchify, token_side
from muon_dist.dit.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
log = logging.getLogger(__name__)


def read_latent(path: Path | str) -> tuple[np.ndarray, np.ndarray | None]:
    """A dense (C, R, R, R) latent and None, or sparse (N, C) features and (N, 3) coordinates."""
    try:
        with np.load(path, allow_pickle=False) as file:
            if "feats" in file and "coords" in file:
                values, coords = file["feats"].astype(np.float32), file["coords"]
            elif "z" in file:
                values, coords = file["z"].astype(np.float32), None
            else:
                raise ValueError(f"it holds {file.files}, not z, or feats and coords")
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise InputError(f"{path}: not a readable latent ({error})") from error
    if not values.size or not np.isfinite(values).all():
        raise InputError(f"{path}: the latent is empty or not finite")
    if coords is None:
        values = values[0] if values.ndim == 5 and len(values) == 1 else values
        if values.shape[1:] != values.shape[-1:] * 3:
            raise InputError(f"{path}: z has shape {values.shape}, not (C, R, R, R)")
        return values, None
    if values.ndim != 2 or coords.shape != (len(values), 3):
        shapes = f"{values.shape} and {coords.shape}"
        raise InputError(f"{path}: feats and coords have shapes {shapes}, not (N, C) and (N, 3)")
    if coords.dtype.kind not in "iuf" or not ((coords >= 0) & (coords % 1 == 0)).all():
        raise InputError(f"{path}: coords must be whole numbers from 0 up")
    return values, coords.astype(np.int64)


@dataclass(frozen=True)
class LatentStore:
    names: list[str]
    spec: Spec
    latents: list[Path]
    pictures: list[list[Path]]
    cache: Path

    def views(self, item: int) -> int:
        return len(self.pictures[item])

    def image(self, item: int, view: int) -> np.ndarray:
        path, size = self.pictures[item][view], self.spec.image_size
        key = b"image 1 %d " % size + _stamp(path)  # bump the 1 when the framing changes
        return cached(self.cache, key, lambda: read_image(path, size, 4))

    def tokens(self, item: int, view: int) -> tuple[np.ndarray, np.ndarray]:
        values, coords = read_latent(self.latents[item])
        return patchify(values, self.spec.patch) if coords is None else (values, coords)


def open_latents(folder: Path, config: DataConfig) -> LatentStore:
    latents = find_files(folder, (".npz",))
    if not latents:
        raise InputError(
            f"{folder} holds neither prepared shapes nor .npz latents: "
            f"if it holds meshes, run `muon-dist prepare` on it first"
        )
    pictures = _match_images(latents, find_files(folder, IMAGE_SUFFIXES))
    if bare := [path for path in latents if not pictures[path]]:
        expected = f"{bare[0]} needs {bare[0].stem}.png, or images in a folder {bare[0].stem}"
        if len(bare) == len(latents):
            raise InputError(f"no latent has an image: {expected}")
        log.warning("Left out %d latents with no image: %s", len(bare), expected)
        latents = [path for path in latents if pictures[path]]

    cache, patch = cache_folder(config.cache), config.patch or 1
    key = b"survey 1 " + b"".join(map(_stamp, latents))
    sparse, channels, side = cached(cache, key, lambda: _survey(latents)).tolist()
    if sparse and patch != 1:
        raise InputError("sparse latents have one token for each coordinate: unset data.patch")
    kind = "sparse" if sparse else "dense"
    spec = Spec(kind, channels * patch**3, token_side(side, patch), patch, config.image_size, 4)
    names = [object_name(path, folder) for path in latents]
    return LatentStore(names, spec, latents, [pictures[path] for path in latents], cache)


def _stamp(path: Path) -> bytes:
    """Changes whenever the file does."""
    try:
        stat = path.stat()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return ascii((path.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode()


def _match_images(latents: list[Path], images: list[Path]) -> dict[Path, list[Path]]:
    """For a/b.npz: a/b.png or a/b/*.png; else the same anywhere; else, if it is alone, a/*.png."""
    by_path, by_name = defaultdict(list), defaultdict(list)
    for image in images:
        for owner in (image.with_suffix(""), image.parent):
            by_path[owner].append(image)
            by_name[owner.name].append(image)
    stems, folders = Counter(p.stem for p in latents), Counter(p.parent for p in latents)
    return {
        path: by_path[path.with_suffix("")]
        or (by_name[path.stem] if stems[path.stem] == 1 else [])
        or (by_path[path.parent] if folders[path.parent] == 1 else [])
        for path in latents
    }


def _survey(latents: list[Path]) -> np.ndarray:
    """(is sparse, channels, side). Reads every file, so that a bad one cannot end a run later."""
    first, side = "", 1
    for path in latents:
        values, coords = read_latent(path)
        form = f"z {values.shape}" if coords is None else f"feats (N, {values.shape[1]})"
        if form != (first := first or form):
            raise InputError(f"{path} holds {form}, but {latents[0]} holds {first}")
        side = max(side, values.shape[1] if coords is None else 2 ** int(coords.max()).bit_length())
    return np.array([coords is not None, values.shape[0 if coords is None else 1], side])
