"""Held-out loss, shape scores beside their baselines, pictures and meshes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from muon_dist.dit.checkpoint import atomic, write_text
from muon_dist.dit.config import Config
from muon_dist.dit.data import Source
from muon_dist.dit.data.source import Split
from muon_dist.dit.engine import micro_batches
from muon_dist.dit.flow import Problem, generate, pose, total_loss
from muon_dist.dit.job import Job
from muon_dist.dit.metrics import baselines, score
from muon_dist.dit.model import DiT
from muon_dist.dit.pictures import export_mesh, sheet


class HeldOut:
    """The first examples of a split, shared out over the ranks.

    Their noise and timesteps are the same in every run, so that runs can be compared.
    """

    def __init__(self, model: DiT, config: Config, source: Source, job: Job, split: Split) -> None:
        self.model, self.config, self.source, self.job = model, config, source, job
        self.split: Split = split

    def loss(self, wrong_image: bool = False) -> float:
        count, total = self.config.eval.examples, torch.zeros((), device=self.job.device)
        for _, problem in self._problems(count, wrong_image):
            total += total_loss(self.model, self.config.flow, problem)
        return sum(self.job.gather(total.item())) / count

    def shapes(self, count: int, wrong_image: bool = False) -> list[Tensor]:
        """On rank 0, the images, their true grids and the model's grids. Elsewhere, nothing."""
        parts = []
        for images, p in self._problems(count, wrong_image):
            tokens = p.tokens, generate(self.model, self.config.flow, p)
            parts.append([images, *(self.source.decode(x, p.coords, p.mask) for x in tokens)])
        parts = [part for share in self.job.gather(parts, everywhere=False) for part in share]
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def _problems(self, count: int, wrong_image: bool) -> Iterator[tuple[Tensor, Problem]]:
        job, size = self.job, micro_batches(self.config, self.job.size)[1]
        mine = range(count * job.rank // job.size, count * (job.rank + 1) // job.size)
        for start in range(0, len(mine), size):
            indices = mine[start : start + size]
            batch = self.source.batch(self.split, indices)
            problem = pose(self.config.flow, batch, indices, seed=0)
            problem = replace(problem, seen=torch.ones(len(indices)))
            if wrong_image:
                problem = replace(problem, condition=self._of_next_object(indices))
            yield batch.images, problem.to(job.device)

    def _of_next_object(self, indices: Sequence[int]) -> Tensor:
        objects = self.source.size(self.split)
        others = [i - i % objects + (i + 1) % objects for i in indices]
        return self.source.batch(self.split, others).condition


def measure(
    model: DiT, config: Config, source: Source, job: Job
) -> tuple[float, Image.Image | None]:
    """The held-out loss during training, and on rank 0 a picture of samples."""
    held_out = HeldOut(model, config, source, job, config.eval.split)
    shown = held_out.shapes(config.eval.pictures) if source.decodable else []
    return held_out.loss(), sheet(*shown) if shown else None


def report(model: DiT, config: Config, source: Source, job: Job, folder: Path) -> None:
    """Write eval.json, samples.png and the meshes, from the test split."""
    test, count = HeldOut(model, config, source, job, "test"), config.eval.examples
    wrong = {"loss": test.loss(wrong_image=True)}
    result: dict[str, Any] = {"step": config.steps, "examples": count, "loss": test.loss()}
    result |= {"objects": min(count, source.size("test")), "baselines": {"wrong_image": wrong}}
    shapes = [test.shapes(count, swap) for swap in (False, True) if source.decodable]
    if job.rank:
        return  # what follows can outlast the timeout on a large data set, so no rank waits for it
    if shapes:
        (images, truth, samples), (*_, misled) = shapes
        result |= score(samples, truth)
        wrong |= score(misled, truth)
        result["baselines"] |= baselines(source, images, truth)
        if shown := min(config.eval.pictures, result["objects"]):
            _draw(folder, images[:shown], truth[:shown], samples[:shown])
    finite = json.loads(json.dumps(result), parse_constant=lambda _: None)  # JSON has no NaN
    write_text(folder / "eval.json", json.dumps(finite, indent=2) + "\n")
    job.say(f"{'test split':15}" + "".join(f"{column:>10}" for column in _COLUMNS))
    for name, row in {"model": result, **result["baselines"]}.items():
        cells = (f"{row[column]:10.4f}" if column in row else f"{'-':>10}" for column in _COLUMNS)
        job.say(f"{name.replace('_', ' '):15}" + "".join(cells))
    job.say(f"results are in {folder}")


_COLUMNS = ("loss", "iou", "chamfer", "fscore")


def _draw(folder: Path, images: Tensor, truth: Tensor, samples: Tensor) -> None:
    with atomic(folder / "samples.png") as temporary:
        sheet(images, truth, samples).save(temporary)
    (folder / "meshes").mkdir(exist_ok=True)
    for kind, grids in {"truth": truth, "sample": samples}.items():
        for index, grid in enumerate(grids):
            path = folder / "meshes" / f"{index:02d}-{kind}.glb"
            if not export_mesh(grid, path):
                path.unlink(missing_ok=True)  # an empty shape must not pass for an earlier one
