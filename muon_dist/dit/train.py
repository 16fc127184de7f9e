"""The training loop."""

import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from muon_dist.dit import checkpoint, evaluate
from muon_dist.dit.config import Config
from muon_dist.dit.data import Source, open_source
from muon_dist.dit.errors import InputError
from muon_dist.dit.folder import claim, record
from muon_dist.dit.job import Job, Stopped
from muon_dist.dit.log import Log
from muon_dist.dit.model import DiT
from muon_dist.dit.trainer import Trainer, load_step
from muon_dist.dit.weights import export


def train(config: Config, job: Job) -> None:
    """Train or resume, then export the averaged weights and evaluate them."""
    source = open_source(config.data, job.device)
    with claim(config, job) as folder:
        model = fit(config, source, job, folder)
        job.first(lambda: export(folder / "model.safetensors", model, config))
        evaluate.report(model, config, source, job, folder)


def fit(config: Config, source: Source, job: Job, folder: Path) -> DiT:
    """Take the steps that remain, and return the averaged model."""
    saved = checkpoint.newest(folder / "checkpoints", job)
    if saved and saved.state["step"] > config.steps:
        raise InputError(
            f"{folder} holds a run at step {saved.state['step']}, past steps = {config.steps}; "
            "choose another --out"
        )
    trainer = Trainer(config, source.spec, job, saved)
    size = sum(shape.numel() for shape in trainer.engine.shapes.values())
    job.say(
        f"{folder}: {size:,} parameters, {config.optimizer.name}, {config.engine} on {job.size} x "
        f"{job.device.type}" + (f", resuming from step {trainer.step}" if saved else "")
    )
    if trainer.step < config.steps:
        job.first(lambda: record(folder, config))
        _loop(trainer, source, folder)
    return trainer.averaged()


def _loop(trainer: Trainer, source: Source, folder: Path) -> None:
    config, job = trainer.config, trainer.job
    with ExitStack() as stack:
        stack.enter_context(_noting_signals(job))
        log = Log(folder, trainer.step, config.steps) if job.rank == 0 else None
        if log:
            stack.enter_context(log.showing())
        loader = stack.enter_context(ThreadPoolExecutor(1))  # works a step ahead
        load = partial(load_step, config, source, job)
        upcoming = loader.submit(load, trainer.step)
        for step in range(trainer.step + 1, config.steps + 1):
            stop_answer = job.poll_signal()
            current, upcoming = upcoming, loader.submit(load, step)
            trainer.advance(current)
            stopping, last = stop_answer(), step == config.steps
            measuring = last or step % config.eval.every == 0
            saving = last or stopping or step % config.checkpoint.every == 0
            if not (measuring or saving or step % config.log_every == 0):
                continue
            rows, picture = trainer.collect(), None
            if measuring:
                rows[-1]["held_out_loss"], picture = evaluate.measure(
                    trainer.averaged(), config, source, job
                )
            if log:
                log.write(rows)
                if picture:
                    log.picture(step, picture)
            trainer.check_progress()
            if saving:
                state, keep = trainer.state(), config.checkpoint.keep
                checkpoint.save(folder / "checkpoints", state, trainer.tensors(), job, keep)
            if stopping:
                raise Stopped(f"stopped at step {step}; the same command resumes from there")


@contextmanager
def _noting_signals(job: Job) -> Iterator[None]:
    """SIGTERM and Ctrl-C only raise a flag, so that all ranks save at the end of one step."""
    numbers = (signal.SIGTERM, signal.SIGINT)
    before = [signal.signal(number, lambda *_: job.signalled.set()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
