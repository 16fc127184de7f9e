"""Checkpoints as whole tensors in safetensors files, with a JSON manifest of their checksums.

No pickle is involved, so loading runs no code, and nothing in them depends on the engine or the
number of ranks. A folder gets its final name only once everything in it is on the disk.
"""

import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from muon_dist.dit.errors import InputError
from muon_dist.dit.job import Job

FORMAT = 1
FILE_BYTES = 2**30  # a rank writes what it holds at this size, which bounds its memory


class Damaged(InputError):
    """A checkpoint that is not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]  # plain values that the trainer stored
    files: dict[str, dict[str, Any]]  # by name: its "crc32" and the names of its "tensors"

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        for file, entry in self.files.items():
            if name in entry["tensors"]:
                with safe_open(self.path / file, "pt") as tensors:
                    tensor = tensors.get_tensor(name)
                if tensor.shape == tuple(shape):
                    return tensor
        raise InputError(f"{self.path} is of another model: it has no {name} of {tuple(shape)}")

    def fault(self, rank: int = 0, ranks: int = 1) -> str | None:
        """What is wrong with this rank's share of the files, if anything."""
        for file in sorted(self.files)[rank::ranks]:
            if not (self.path / file).is_file():
                return f"{self.path / file} is missing"
            if _crc32(self.path / file) != self.files[file]["crc32"]:
                return f"{self.path / file} is truncated or corrupt"
        return None


def listed(folder: Path) -> list[Path]:
    """The finished checkpoints, newest first."""
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def read_manifest(path: Path) -> Checkpoint:
    file = path / "manifest.json"
    try:
        manifest = json.loads(file.read_bytes())
        intact = manifest.pop("sha256") == _digest(manifest)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        intact = False
    if not intact:
        raise Damaged(f"{file} is missing, truncated or corrupt")
    if manifest["format"] != FORMAT:
        raise InputError(f"{path} has format {manifest['format']}; this version reads {FORMAT}")
    return Checkpoint(path, manifest["state"], manifest["files"])


def newest(folder: Path, job: Job) -> Checkpoint | None:
    """The newest whole checkpoint. Damaged ones after it are renamed, and never deleted."""
    damaged: dict[Path, str] = {}
    for path in job.first(lambda: listed(folder)):
        try:
            checkpoint = read_manifest(path)
            fault = checkpoint.fault(job.rank, job.size)
        except Damaged as error:
            fault = str(error)
        if fault := next(filter(None, job.gather(fault)), None):
            damaged[path] = fault
            continue
        for fault in damaged.values():
            job.say(f"skipping a checkpoint: {fault}")
        job.first(lambda: [bad.rename(f"{bad}.damaged-{os.urandom(2).hex()}") for bad in damaged])
        return checkpoint
    if damaged:
        fault = next(iter(damaged.values()))
        raise InputError(f"no checkpoint is whole: {fault}. To start again, choose another --out")
    return None


def save(
    folder: Path, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], job: Job, keep: int
) -> None:
    """Every rank passes the same whole tensors, and writes an even share of them."""
    final = folder / f"step-{state['step']:08d}"
    partial = final.with_suffix(".partial")

    def begin() -> None:
        _sweep(folder)
        partial.mkdir(parents=True)

    def commit(files: dict[str, Any]) -> None:
        manifest = {"format": FORMAT, "state": state, "files": files}
        write_text(partial / "manifest.json", json.dumps({**manifest, "sha256": _digest(manifest)}))
        partial.rename(final)
        _sync(folder)
        for old in listed(folder)[keep:]:
            old.rename(old.with_suffix(".partial"))

    job.first(begin)
    shares = _shares(tensors, job)
    files, failure = {}, None
    for index, share in enumerate(shares):  # to the end even on failure: `tensors` communicates
        file = partial / f"rank-{job.rank}-{index}.safetensors"
        try:
            write_tensors(file, share)
            files[file.name] = {"crc32": _crc32(file), "tensors": list(share)}
        except InputError as error:
            failure = failure or str(error)
    try:
        if failure := next(filter(None, job.gather(failure)), None):
            raise InputError(f"{failure}. Earlier checkpoints are intact")
        everyone = {name: entry for part in job.gather(files) for name, entry in part.items()}
        job.first(lambda: commit(everyone))
    finally:
        if job.rank == 0:
            _sweep(folder)


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    with atomic(path) as temporary:
        mode = temporary.stat().st_mode  # safetensors would leave it readable by its owner alone
        save_file(tensors, temporary, metadata)
        temporary.chmod(mode)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a file to fill, which then replaces `path` whole or not at all."""
    temporary = path.with_name(f".{path.name}")
    try:
        temporary.touch()
        yield temporary
        _sync(temporary)
        temporary.replace(path)
        _sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot write {path}: {getattr(error, 'strerror', 0) or error}"
        ) from error
    finally:
        temporary.unlink(missing_ok=True)


def _shares(tensors: Iterable[tuple[str, Tensor]], job: Job) -> Iterator[dict[str, Tensor]]:
    loads, held, size = [0] * job.size, {}, 0
    for name, tensor in tensors:
        writer = loads.index(min(loads))
        loads[writer] += tensor.nbytes
        if writer == job.rank:
            held[name] = tensor.to("cpu", copy=True).contiguous()
            size += tensor.nbytes
        if size >= FILE_BYTES:
            yield held
            held, size = {}, 0
    if held:
        yield held


def _sweep(folder: Path) -> None:
    for path in folder.glob("step-*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return value


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
