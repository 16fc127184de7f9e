"""A trained model as one safetensors file, which also says how to rebuild and condition it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from muon_dist.dit import checkpoint
from muon_dist.dit.config import Config, from_dict
from muon_dist.dit.data import Spec
from muon_dist.dit.errors import InputError
from muon_dist.dit.model import DiT, meta_model


def describe(config: Config, spec: Spec) -> dict[str, Any]:
    """What sampling needs. The decoder's name is left out, since importing it runs code."""
    kept = {"model": asdict(config.model), "flow": asdict(config.flow)}
    settings = kept | {"precision": config.precision, "data": {"encoder": config.data.encoder}}
    return {"format": checkpoint.FORMAT, "config": settings, "spec": asdict(spec)}


def export(path: Path, model: DiT, config: Config) -> None:
    weights = {name: weight.to("cpu", copy=True) for name, weight in model.state_dict().items()}
    description = json.dumps(describe(config, model.spec))
    checkpoint.write_tensors(
        path, weights, format="pt", muon_dist=description, step=str(config.steps)
    )


def load(run: Path) -> tuple[DiT, Config]:
    """The exported model, or the newest checkpoint's average if the run has gone further."""
    file = run / "model.safetensors" if run.is_dir() else run
    newest = checkpoint.listed(run / "checkpoints")[:1]
    if file.is_file():
        try:
            with safe_open(file, "pt") as opened:
                metadata = opened.metadata()
            if all(checkpoint.step_of(path) <= int(metadata["step"]) for path in newest):
                model, config = _rebuild(json.loads(metadata["muon_dist"]))
                return _filled(model, load_file(file)), config
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{file} is damaged, or no model of muon-dist's: {error}") from error
    for path in newest:
        saved = checkpoint.read_manifest(path)
        if fault := saved.fault():
            raise InputError(fault)
        model, config = _rebuild(saved.state["description"])
        weights = {name: saved.read(f"ema/{name}", p.shape) for name, p in model.named_parameters()}
        return _filled(model, weights), config
    raise InputError(f"{run} is no run's folder: it has no model.safetensors and no checkpoint")


def _filled(model: DiT, weights: dict[str, Tensor]) -> DiT:
    """With copies: a tensor's alignment in a mapped file would change the rounding of products."""
    model.to_empty(device="cpu").load_state_dict(weights)
    return model


def _rebuild(description: dict[str, Any]) -> tuple[DiT, Config]:
    if description["format"] != checkpoint.FORMAT:
        raise InputError(f"its format is {description['format']}, not {checkpoint.FORMAT}")
    config = from_dict(Config, description["config"])
    return meta_model(config, Spec(**description["spec"])), config
