"""From one picture to a mesh, with a trained model and no training data."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from muon_dist.dit.data import Batch, decode, load_decoder, read_picture, sample_coords
from muon_dist.dit.errors import InputError
from muon_dist.dit.flow import generate, pose
from muon_dist.dit.job import pick_device
from muon_dist.dit.pictures import export_mesh, preview
from muon_dist.dit.weights import load


def sample(
    run: Path,
    image: Path,
    out: Path,
    *,
    seed: int = 0,
    steps: int | None = None,
    guidance: float | None = None,
    encoder: str | None = None,
    decoder: str | None = None,
    coords: str | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> tuple[Path, Path]:
    """Write a mesh, and beside it a preview.

    Args:
        seed: Decides the noise.
        steps: Euler steps; by default the run's.
        guidance: Classifier-free guidance scale; by default the run's.
        encoder: The run's DINOv2, if its folder has moved.
        decoder: For latents: `package.module:function`, from one latent to a distance grid.
        coords: For sparse latents: an .npz whose `coords` say where the tokens lie.
        device: Where to compute.
    """
    model, config = load(run)
    spec, where = model.spec, pick_device(device)
    if spec.kind != "grid" and decoder is None:
        raise InputError(f"{run} makes latents: pass --decoder package.module:function")
    given: dict = {"sample_steps": steps, "guidance": guidance}
    flow = replace(config.flow, **{key: v for key, v in given.items() if v is not None})
    to_grid = load_decoder(decoder)
    images, condition = read_picture(image, spec, encoder or config.data.encoder)
    places = sample_coords(spec, Path(coords) if coords else None)
    blank = Batch(torch.zeros(*places.shape[:2], spec.channels), places, None, images, condition)
    problem = pose(flow, blank, [0], seed % 2**32).to(where)
    grid = decode(spec, generate(model.to(where), flow, problem), problem.coords, None, to_grid)[0]
    out.parent.mkdir(parents=True, exist_ok=True)
    if not export_mesh(grid, out):
        raise InputError(f"the model made an empty shape of {image}: try another --seed or picture")
    shown = out.with_suffix(".preview.png")  # `chair.png` is as likely as not the input
    preview(images[0], grid).save(shown)
    return out, shown
