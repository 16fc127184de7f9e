"""Arrays kept on disk under a digest of all that they depend on, so that none can be stale."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from muon_dist.dit.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place once it is whole. Several processes may race to write it."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def cache_folder(chosen: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "muon_dist")
    return Path(chosen or default).expanduser()


def cached(folder: Path, key: bytes, compute: Callable[[], np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256(key).hexdigest()
    path = folder / digest[:2] / f"{digest}.npy"
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError):  # not there yet, or damaged
        array = compute()
    with replacing(path) as file:
        np.save(file, array)
    return array
