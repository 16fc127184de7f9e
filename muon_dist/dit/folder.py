"""A run's folder belongs to one run, and to one live job at a time."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from muon_dist.dit.checkpoint import listed, write_text
from muon_dist.dit.config import Config
from muon_dist.dit.errors import InputError
from muon_dist.dit.job import Job

HEADER = "# The resolved settings of a muon-dist run.\n"
OUTPUTS = (
    *("config.yaml", "metrics.jsonl", "checkpoints", "tensorboard", "pictures"),
    *("eval.json", "samples.png", "meshes", "model.safetensors"),
)
# What makes a run that run. Everything else, `steps` included, may change when it is resumed.
IDENTITY = ("seed", "batch_size", "data.", "model.", "flow.", "optimizer.")
FREE = ("data.cache", "data.decoder", "flow.guidance", "flow.sample_steps")


@contextmanager
def claim(config: Config, job: Job) -> Iterator[Path]:
    """Hold the folder. The lock dies with its process, so a crash leaves nothing to clear."""
    folder = Path(config.out).expanduser()
    with ExitStack() as stack:

        def take() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / ".lock").open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"{folder} is in use by a live run; choose another --out"
                ) from None
            _refuse_stranger(folder, config)

        job.first(take)
        if not all(job.gather(job.rank == 0 or ".lock" in _entries(folder))):
            raise InputError(f"not every rank sees {folder}: --out must be on a shared file system")
        yield folder


def record(folder: Path, config: Config) -> None:
    """Write the settings as a file that `train` accepts."""
    write_text(folder / "config.yaml", HEADER + yaml.safe_dump(asdict(config), sort_keys=False))


def _refuse_stranger(folder: Path, config: Config) -> None:
    present = sorted(_entries(folder).intersection(OUTPUTS))
    if not present:
        return
    try:
        text = (folder / "config.yaml").read_text(encoding="utf-8")
        before = _identity(yaml.safe_load(text)) if text.startswith(HEADER) else None
    except (FileNotFoundError, ValueError, AttributeError, yaml.YAMLError):
        before = None
    if before is None:
        raise InputError(
            f"{folder} holds a {present[0]} that is not this run's; choose another --out"
        )
    if not listed(folder / "checkpoints"):
        if "model.safetensors" in present:
            raise InputError(f"{folder} has a trained model but no checkpoint; use another --out")
        if "metrics.jsonl" not in present or not (folder / "metrics.jsonl").stat().st_size:
            return  # a false start, with nothing to lose
    for key, value in _identity(asdict(config)).items():
        if before.get(key, value) != value:
            raise InputError(
                f"{folder} holds another run, whose {key} is {before[key]} and not {value}; "
                "choose another --out"
            )


def _entries(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()} if folder.is_dir() else set()


def _identity(settings: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in json.loads(json.dumps(settings, default=str)).items():
        nested = isinstance(value, dict)
        flat.update({f"{key}.{k}": v for k, v in value.items()} if nested else {key: value})
    for key in ("data.path", "data.encoder"):  # `shapes/` and `./shapes` are one folder
        flat[key] = flat.get(key) and str(Path(flat[key]))
    return {key: v for key, v in flat.items() if key.startswith(IDENTITY) and key not in FREE}
