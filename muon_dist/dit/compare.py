"""Muon against AdamW with one budget: the same rates to try, steps, data and seeds."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from muon_dist.dit.checkpoint import atomic, write_text
from muon_dist.dit.config import Config
from muon_dist.dit.data import Source, open_source
from muon_dist.dit.errors import InputError
from muon_dist.dit.evaluate import HeldOut
from muon_dist.dit.folder import claim
from muon_dist.dit.job import Job
from muon_dist.dit.log import read_rows
from muon_dist.dit.metrics import score
from muon_dist.dit.train import fit
from muon_dist.dit.trainer import Diverged

Result = dict[str, Any]
AXES = ("step", "seconds", "held_out_loss")


def compare(config: Config, job: Job) -> None:
    """Write compare.json and compare.png. Each trial is a run's folder, so it all resumes."""
    source, root = open_source(config.data, job.device), Path(config.out).expanduser() / "compare"
    results: dict[str, Result] = {}
    for name in config.compare.optimizers:
        results[name] = _tune(_set(config, "optimizer", name=name), source, job, root)
    summary = {"ranks": job.size, "device": job.device.type, "config": asdict(config), **results}
    if len(results) == 2:
        summary["muon_to_adamw_final_loss"] = race(results["muon"], results["adamw"])
    job.first(lambda: _publish(root, summary, results))


def race(muon: Result, adamw: Result) -> Result:
    """The first measurement at which Muon's mean curve is down to AdamW's mean final loss."""
    target, budget = adamw["final_loss"], adamw["seconds"]
    for step, seconds, loss in zip(*(muon["curve"][axis] for axis in AXES), strict=True):
        if loss <= target:
            return {
                "loss": target,
                "step": step,
                "seconds": seconds,
                "time_share": seconds / budget,
            }
    return {"loss": target, "step": None, "seconds": None, "time_share": None}


def _tune(config: Config, source: Source, job: Job, root: Path) -> Result:
    """Pick the rate on the validation split, then measure it on the test split with new seeds."""
    sweep, budget = {}, config.compare
    choosing = _set(config, "eval", split="validation", every=config.steps, pictures=0)
    for lr in budget.lrs:
        try:
            trial = _trial(_set(choosing, "optimizer", lr=lr), source, job, root)
            sweep[lr] = trial["held_out_loss"][-1]
        except Diverged:
            sweep[lr] = None
    finished = {lr: loss for lr, loss in sweep.items() if loss is not None}
    if not finished:
        raise InputError(f"{config.optimizer.name} diverged at every rate: lower compare.lrs")
    best = min(finished, key=finished.__getitem__)
    every = math.ceil(config.steps / budget.evaluations)
    testing = _set(_set(choosing, "optimizer", lr=best), "eval", split="test", every=every)
    seeds = range(config.seed + 1, config.seed + 1 + budget.seeds)
    runs = [_trial(replace(testing, seed=seed), source, job, root) for seed in seeds]
    curve = {axis: np.mean([run[axis] for run in runs], axis=0).tolist() for axis in AXES}
    return {
        "lr": best,
        "lr_at_edge": best in (min(budget.lrs), max(budget.lrs)),
        "sweep": [{"lr": lr, "validation_loss": loss} for lr, loss in sweep.items()],
        "final_loss": curve["held_out_loss"][-1],
        "final_loss_std": float(np.std([run["held_out_loss"][-1] for run in runs])),
        "seconds": curve["seconds"][-1],
        "iou": float(np.mean([run["iou"] for run in runs])) if source.decodable else None,
        "curve": curve,
        "runs": runs,
    }


def _trial(config: Config, source: Source, job: Job, root: Path) -> Result:
    # The name holds what a resumed run may change, but a fair comparison may not.
    settings, measured = config.optimizer, config.eval
    name = f"{settings.name}-lr{settings.lr}-seed{config.seed}-{config.steps}steps"
    name += f"-{measured.split}{measured.examples}-every{measured.every}"
    config = _set(replace(config, out=str(root / name)), "checkpoint", keep=1)
    with claim(config, job) as folder:
        model = fit(config, source, job, folder)
        scored = measured.split == "test" and source.decodable
        shapes = HeldOut(model, config, source, job, "test").shapes(measured.examples * scored)

        def summarize() -> Result:
            rows = [row for row in read_rows(folder / "metrics.jsonl") if "held_out_loss" in row]
            curve = {axis: [row[axis] for row in rows] for axis in AXES}
            return {"seed": config.seed, **curve, **(score(shapes[2], shapes[1]) if shapes else {})}

        return job.first(summarize)


def _publish(root: Path, summary: Result, results: dict[str, Result]) -> None:
    write_text(root / "compare.json", json.dumps(summary, indent=2) + "\n")
    figure = Figure(figsize=(10, 4), layout="constrained")
    for plot, axis in zip(figure.subplots(1, 2, sharey=True), AXES, strict=False):
        for name, result in results.items():
            x, losses = result["curve"][axis], [run["held_out_loss"] for run in result["runs"]]
            label = f"{'Muon' if name == 'muon' else 'AdamW'}, lr {result['lr']:g}"
            plot.plot(x, result["curve"]["held_out_loss"], label=label)
            plot.fill_between(x, np.min(losses, axis=0), np.max(losses, axis=0), alpha=0.25)
        if "adamw" in results:
            plot.axhline(results["adamw"]["final_loss"], color="grey", linestyle=":")
        plot.set(xlabel="steps" if axis == "step" else "seconds of training", yscale="log")
        plot.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("held-out loss (mean and range over seeds)")
    figure.axes[0].legend()
    with atomic(root / "compare.png") as temporary:
        figure.savefig(temporary, dpi=120)
    for name, result in results.items():
        edge = " (the edge of compare.lrs)" if result["lr_at_edge"] else ""
        loss = f"{result['final_loss']:.4f} ± {result['final_loss_std']:.4f}"
        print(f"{name}: lr {result['lr']:g}{edge}, test loss {loss}, {result['seconds']:.0f} s")
    if outcome := summary.get("muon_to_adamw_final_loss"):
        share = outcome["time_share"]
        when = "never" if share is None else f"after {share:.0%} of AdamW's time"
        print(f"Muon reaches AdamW's final loss {when}")
    print(f"results are in {root}")


def _set(config: Config, section: str, **values: Any) -> Config:
    return replace(config, **{section: replace(getattr(config, section), **values)})
