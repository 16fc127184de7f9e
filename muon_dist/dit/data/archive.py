"""The file that `prepare` writes.

Records of one size, then a JSON index, then the index's length and a magic string. One file can
be replaced atomically, any view is one read, and there is nothing in it to execute.
"""

import json
import os
import struct
import weakref
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from muon_dist.dit.data.grids import GridStore, grid_spec
from muon_dist.dit.errors import InputError

FILE_NAME, MAGIC, VERSION = "shapes.bin", b"muon_dist shapes", 1
FOOTER = struct.Struct(f"<Q{len(MAGIC)}s")


@dataclass(frozen=True)
class Index:
    meshes: str  # the folder that they came from
    resolution: int
    image_size: int
    views: int
    names: list[str]

    @property
    def view_bytes(self) -> int:
        return 2 * self.image_size**2

    @property
    def record_bytes(self) -> int:
        return self.resolution**3 + self.views * self.view_bytes


def write_index(file: BinaryIO, index: Index) -> None:
    text = json.dumps({"version": VERSION, **asdict(index)}).encode()
    file.write(text + FOOTER.pack(len(text), MAGIC))


def read_index(file: BinaryIO) -> Index:
    damaged = InputError(f"{file.name} is damaged or not from `prepare`: move it and prepare again")
    try:
        end = file.seek(-FOOTER.size, os.SEEK_END)
        length, magic = FOOTER.unpack(file.read())
        if magic != MAGIC:
            raise damaged
        file.seek(end - length)
        fields = json.loads(file.read(length))
        version = fields.pop("version")
        if version == VERSION:
            index = Index(**fields)
            if end - length != len(index.names) * index.record_bytes:
                raise damaged
            return index
    except (OSError, ValueError, TypeError, KeyError):
        raise damaged from None
    raise InputError(f"{file.name} has format {version}, and this release reads format {VERSION}")


def open_archive(path: Path, patch: int | None) -> GridStore:
    # Held open, so that a run keeps its data even if the folder is prepared again meanwhile.
    with path.open("rb") as file:
        index, descriptor = read_index(file), os.dup(file.fileno())

    def read(item: int, offset: int, count: int) -> bytes:
        return os.pread(descriptor, count, item * index.record_bytes + offset)

    def read_grid(item: int) -> np.ndarray:
        data = read(item, 0, index.resolution**3)
        return np.frombuffer(data, np.int8).reshape((index.resolution,) * 3)

    def read_render(item: int, view: int) -> np.ndarray:
        data = read(item, index.resolution**3 + view * index.view_bytes, index.view_bytes)
        return np.frombuffer(data, np.uint8).reshape(2, index.image_size, index.image_size)

    weakref.finalize(read, os.close, descriptor)
    spec = grid_spec(index.resolution, index.image_size, patch)
    return GridStore(index.names, spec, index.views, read_grid, read_render)
