"""Finding the user's files."""

import os
import unicodedata
from pathlib import Path

from muon_dist.dit.errors import InputError


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Files at any depth with these suffixes in any case. Links are followed, each folder once.

    Hidden entries are left out, such as the `._chair.obj` that macOS puts beside `chair.obj`.
    """
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, onerror=_unreadable, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        wanted = (n for n in files if n.lower().endswith(suffixes) and not n.startswith("."))
        found += [Path(parent, name) for name in sorted(wanted)]
    return found


def _unreadable(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}: {error.strerror}")


def object_name(path: Path, folder: Path) -> str:
    """The same on every machine, since it decides the object's split."""
    return unicodedata.normalize("NFC", path.relative_to(folder).as_posix())
