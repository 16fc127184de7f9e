"""What only a GPU can show. Most cases also run on the CPU, which keeps them in working order.

Each runs in ranks of its own, since a process that has used CUDA can no longer fork.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from muon_dist import Muon
from muon_dist.exchange import Exchange, Peers
from muon_dist.kernels.fallback import verdicts
from muon_dist.plan import Transfer, Trip
from muon_dist.selftest import engines
from muon_dist.selftest.checks import checks
from muon_dist.selftest.probe import Probe
from tests.optimizer.common import assert_right_everywhere, maker, reference, snapshot, trained
from tests.ranks import run_ranks
from tests.reference import assert_identical

devices = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def on(kind, count, function, *args, backend=None):
    backend = backend or {"cpu": "gloo", "cuda": "nccl"}[kind]
    return run_ranks(count, _on_device, kind, function, *args, backend=backend, fork=kind == "cpu")


def _on_device(kind, function, *args):
    device = torch.device(kind)
    if kind == "cuda":
        device = torch.device(kind, dist.get_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    result = function(device, *args)
    assert not any(verdicts().values()), verdicts()
    return result


def two_ranks(device):
    options = {"max_grad_norm": 1.0, "bucket_bytes": 20_000}
    return [trained(e(Probe(), maker(**options), device)) for e in (engines.ddp, engines.fsdp2)]


@devices
def test_two_gloo_ranks_match_the_reference(kind):
    for by_rank in zip(*on(kind, 2, two_ranks, backend="gloo"), strict=True):
        assert_right_everywhere(by_rank, reference(max_grad_norm=1.0))


def one_rank(device):
    # Offloaded weights stay on the CPU while the products run on the device.
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    reference().assert_matches(
        trained(engines.fsdp2(Probe(), maker(), device, offload_policy=policy))
    )

    for dtype in (torch.float32, torch.bfloat16):
        job = engines.single(Probe().to(dtype), maker(ns_coefficients=None, ns_dtype=None), device)
        job.train(0)
        before = snapshot(job.optimizer)
        job.loss(1).backward()
        job.probe.weights()["tall"].grad[3, 3] = torch.nan
        job.optimizer.step()
        assert_identical(snapshot(job.optimizer), before)
        assert job.optimizer.skipped_steps == 1

    # A plan for one rank exchanges nothing, so send the buffer's middle to its end by hand.
    trip, buffer = Trip([4], [4], []), torch.arange(12, device=device).bfloat16()
    plan = Transfer(None, [], [], 12, 4, 8, gather=trip, shares=[12])
    exchange = Exchange(plan, buffer, Peers(dist.group.WORLD, device))
    for action in (
        exchange.start_gather,
        exchange.finish_gather,
        exchange.start_scatter,
        exchange.wait,
    ):
        action()
    assert buffer.tolist() == [*range(8), *range(4, 8)]


@devices
def test_offload_skipping_and_collectives_on_one_rank(kind):
    on(kind, 1, one_rank)


def steady_steps(device):
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        layers = (nn.TransformerEncoderLayer(256, 4, 1024) for _ in range(3))
        model = nn.Sequential(*layers).to(device)
        optimizer = Muon(model, torch.tensor(1e-3, device=device), max_grad_norm=1.0)
        for step in range(3):
            for p in model.parameters():
                p.grad = torch.randn_like(p)
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            optimizer.step()
            torch.cuda.set_sync_debug_mode("default")
        runs.append(snapshot(optimizer))
    assert_identical(*runs)
    assert verdicts()


@pytest.mark.gpu
def test_a_steady_step_never_waits_and_repeats_bit_for_bit():
    on("cuda", 1, steady_steps)


def all_checks(device):
    return {name: check() for name, check in checks(device)}


@pytest.mark.gpu
def test_every_engine_on_nccl():
    for findings in on("cuda", min(4, torch.cuda.device_count()), all_checks):
        assert not {name: text for name, (passed, text) in findings.items() if passed is False}
