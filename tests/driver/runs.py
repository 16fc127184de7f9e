"""Very small runs of the real command, on forked ranks."""

import contextlib
import io
import json
from pathlib import Path

import torch
from safetensors.torch import load_file

import muon_dist.cli.compare
import muon_dist.cli.train  # noqa: F401  (imported once, before the ranks are forked)
from muon_dist.cli import main
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
SMALL = """
    --steps 6 --batch_size 5 --device cpu --data.objects 24 --log_every 2 --timeout_s 120
    --model.width 18 --model.depth 2 --model.heads 3 --model.mlp_width 25 --model.condition_width 14
    --optimizer.warmup_steps 2 --optimizer.lr 1e-2 --optimizer.max_grad_norm 0.5
    --flow.condition_dropout 0.2 --flow.sample_steps 2 --flow.time_mean 0.5
    --eval.every 3 --eval.examples 4 --eval.pictures 0 --checkpoint.every 3
""".split()  # noqa: SIM905


def command(*argv):
    """The exit status and what was printed to stderr."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        return main([str(argument) for argument in argv]), errors.getvalue()


def attempt(out, options="", ranks=1, name="train"):
    return run_ranks(ranks, command, name, *SMALL, "--out", out, *options.split())


def train(out, options="", ranks=1, name="train"):
    for status, errors in attempt(out, options, ranks, name):
        assert status == 0, errors
    return out


def refusal(outcome):
    """The one line with which a command failed."""
    status, errors = outcome
    assert status != 0
    assert errors.count("\n") == 1 and errors.startswith("muon-dist: "), errors
    return errors


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def column(run, key):
    return [row[key] for row in rows(run) if key in row]


def state(run):
    """Weights, their average and the optimizer's moments, from the newest checkpoint."""
    newest = max((run / "checkpoints").glob("step-????????"))
    return {k: v for file in newest.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_run(run, reference, tolerance=0.0):
    assert column(run, "step") == column(reference, "step")
    for key in ("loss", "grad_norm", "held_out_loss", "lr"):
        ours, theirs = column(run, key), column(reference, key)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=0, msg=f"{key}: {{}}".format)
    ours, theirs = state(run), state(reference)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name] - tensor).norm() <= 30 * tolerance * tensor.norm(), name


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
