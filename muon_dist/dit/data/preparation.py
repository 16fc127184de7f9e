"""A folder of meshes to training data, in parallel."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from muon_dist.dit.data.archive import FILE_NAME, Index, read_index, write_index
from muon_dist.dit.data.cache import replacing
from muon_dist.dit.data.files import find_files, object_name
from muon_dist.dit.data.meshes import SUFFIXES, Recipe, make_record
from muon_dist.dit.data.spec import check_range
from muon_dist.dit.errors import InputError

MAX_SECONDS = 1800  # for one mesh


@dataclass(frozen=True)
class Prepared:
    written: int
    skipped: int


def prepare(
    mesh_dir: Path,
    out: Path,
    *,
    resolution: int = 32,
    image_size: int = 64,
    views: int = 16,
    up: Literal["y", "z"] = "y",
    workers: int | None = None,
) -> Prepared:
    """Turn a folder of meshes into rendered views and distance grids.

    Args:
        mesh_dir: Folder with OBJ, GLB, PLY, STL or OFF files, at any depth.
        out: Folder in which to write shapes.bin.
        resolution: Cells along a grid's side, a multiple of 4.
        image_size: Pixels along a view's side.
        views: Views of each mesh.
        up: The axis that points up in the files. GLB is always Y-up.
        workers: Processes to use; by default one per core.
    """
    mesh_dir, target = Path(mesh_dir).expanduser(), Path(out).expanduser() / FILE_NAME
    workers = _cores() if workers is None else workers
    check_range("resolution", resolution, 16, 128, step=4)
    check_range("image_size", image_size, 16, 1024)
    check_range("views", views, 1, 256)
    check_range("workers", workers, 1, 4096)
    paths = find_files(mesh_dir, SUFFIXES)
    if not paths:
        raise InputError(f"{mesh_dir} holds no meshes ({', '.join(SUFFIXES)})")
    index = Index(str(mesh_dir.resolve()), resolution, image_size, views, names=[])
    if target.is_file():
        with target.open("rb") as old:
            if (origin := read_index(old).meshes) != index.meshes:
                raise InputError(f"{target} was prepared from {origin}: choose another --out")

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    job = partial(_convert, mesh_dir, Recipe(resolution, image_size, views, up))
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    with replacing(target) as file, bar:
        results = isolated_map(job, paths, workers)
        for path, result in bar.track(results, len(paths), description="Preparing"):
            if isinstance(result, str):
                console.print(f"Skipped {path}: {result}")
            else:
                file.write(result)
                index.names.append(object_name(path, mesh_dir))
        if not index.names:
            raise InputError(f"none of the meshes in {mesh_dir} could be read")
        write_index(file, index)
    done = Prepared(len(index.names), len(paths) - len(index.names))
    console.print(f"Wrote {done.written} of {len(paths)} meshes to {target}")
    return done


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _convert(folder: Path, recipe: Recipe, path: Path) -> bytes | str:
    """In a worker: a mesh's record, or why there is none."""
    warnings.simplefilter("ignore")
    signal.alarm(MAX_SECONDS)  # ends the process, even from inside a C loop
    try:
        return make_record(path, object_name(path, folder), recipe)
    except InputError as error:
        return str(error)
    except Exception as error:  # a parser may raise anything on a corrupt file
        return f"not a readable mesh ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    finally:
        signal.alarm(0)


def isolated_map(
    job: Callable[[Path], bytes | str], paths: Sequence[Path], workers: int
) -> Iterator[tuple[Path, bytes | str]]:
    """Each path with its result, as they finish.

    A process that dies breaks its whole pool, so every worker is a pool of its own: a crash then
    names its file and loses no other.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    new_pool = partial(ProcessPoolExecutor, 1, context, _follow_parent)
    idle = [new_pool() for _ in paths[:workers]]
    busy: dict[Future, tuple[Path, ProcessPoolExecutor]] = {}
    waiting = list(reversed(paths))
    try:
        while waiting or busy:
            while waiting and idle:
                path, pool = waiting.pop(), idle.pop()
                busy[pool.submit(job, path)] = path, pool
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                path, pool = busy.pop(future)
                try:
                    result = future.result()
                except BrokenProcessPool:
                    result = f"its worker died (a crash, no memory, or over {MAX_SECONDS} s)"
                    pool.shutdown()
                    pool = new_pool()
                idle.append(pool)
                yield path, result
    finally:
        for pool in idle + [pool for _, pool in busy.values()]:
            pool.shutdown(wait=not busy)


def _follow_parent() -> None:
    """End this worker quietly on Ctrl-C, and with its parent, however that ends."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
