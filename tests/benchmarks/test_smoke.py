"""The command's counted figures, against ones worked out by hand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BLOCK = [(36, 12), (12, 12), (12, 12), (24, 8), (12, 12), (64, 12), (12, 64)]  # at width 12


def test_counted_figures(tmp_path):
    options = "headline --device cpu --cases host/ddp-2 --blocks 2 --rounds 1"
    options += " --only muon_dist adamw torch torchtitan"
    command = [sys.executable, "-m", "benchmarks", *options.split(), "--out", str(tmp_path)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=180)
    (case,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    ours, adamw, peer = (case["rows"][name] for name in ("muon_dist", "adamw", "torch"))

    # Each rank owns one block and sends it to the other; the guard's sum adds a little.
    block_bytes = 4 * sum(rows * cols for rows, cols in BLOCK)
    assert case["ideal_bytes"] == block_bytes
    assert block_bytes <= ours["mean_sent"] <= 1.05 * block_bytes
    assert ours["scratch"] >= block_bytes  # its buffers count, though made at the first step
    assert ours["dtypes"] == ["float32"]
    assert ours["flops"] >= ours["mean_halved_flops"] > 0
    assert ours["efficiency"] > 0.8
    assert ours["distance"] < 0.3
    assert (adamw["flops"], adamw["sent"], adamw["scratch"]) == (0, 0, 0)
    assert case["rows"]["torchtitan"] == {"skipped": "does not support ddp"}

    if hasattr(torch.optim, "Muon"):  # five quintic steps on both blocks, on every rank
        sides = [sorted(shape) for shape in BLOCK]
        assert peer["flops"] == 2 * 5 * sum(4 * n * n * m + 2 * n**3 for n, m in sides)
        assert peer["dtypes"] == ["float32"]
        assert peer["calls"] > ours["calls"] > adamw["calls"]
        assert ours["distance"] < peer["distance"]
        assert case["lead"] == ["torch", pytest.approx(peer["step"] / ours["step"])]
    else:
        assert "torch.optim._muon" in peer["skipped"]
    assert "| muon_dist |" in (tmp_path / "results.md").read_text(encoding="utf-8")
