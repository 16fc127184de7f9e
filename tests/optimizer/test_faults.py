"""Bad gradients and ranks that disagree, under each engine and with default settings."""

import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from muon_dist import Muon
from muon_dist.layouts.dtensor import local
from muon_dist.selftest import engines
from muon_dist.selftest.probe import SHAPES, Probe, gradient
from tests.optimizer.common import (
    CPU,
    assert_right_everywhere,
    maker,
    reference,
    snapshot,
    trained,
)
from tests.optimizer.layouts import start
from tests.ranks import run_ranks
from tests.reference import assert_identical

ENGINES = [("ddp", 3), ("fsdp2", 3), ("fsdp1", 3), ("hsdp", 4), ("fsdp2-tp", 4)]


def last_holder(job, name):
    """Whether this is the last rank that holds part of a weight."""
    holds = [None] * dist.get_world_size()
    dist.all_gather_object(holds, local(job.probe.weights()[name]).numel() > 0)
    return dist.get_rank() == max(rank for rank, held in enumerate(holds) if held)


@pytest.mark.parametrize(("layout", "ranks"), ENGINES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_bad_element_on_one_rank_changes_nothing_anywhere(layout, ranks, dtype, caplog):
    def rank():
        job, clean = (start(layout, Probe().to(dtype), ns_coefficients=None) for _ in range(2))
        job.optimizer.state_dict()
        for step, (name, value) in enumerate([("tall", "nan"), ("table", "inf"), ("qkv", "-inf")]):
            before = snapshot(job.optimizer)
            job.loss(99).backward()
            if last_holder(job, name):
                local(job.probe.weights()[name].grad).view(-1)[0] = float(value)
            job.optimizer.step()
            job.optimizer.zero_grad()
            assert_identical(snapshot(job.optimizer), before)
            assert not job.optimizer.grad_norm.isfinite()
            job.train(step)
        assert_identical(job.weights(), trained(clean))
        return job.optimizer.skipped_steps.item(), caplog.text.count("Muon skipped a step")

    assert run_ranks(ranks, rank) == [(3, 3)] + [(3, 0)] * (ranks - 1)


@pytest.mark.parametrize(("layout", "ranks"), ENGINES)
def test_a_gradient_missing_everywhere_leaves_its_parameter_alone(layout, ranks):
    missing = ["qkv", "bias", "experts"]

    def rank():
        job = start(layout)
        for step in range(3):
            job.loss(step).backward()
            for name in missing if step != 1 else ():
                job.probe.weights()[name].grad = None
            job.optimizer.step()
            job.optimizer.zero_grad()
        return job.weights()

    expected = reference([])
    for step in range(3):
        names = [name for name in SHAPES if step == 1 or name not in missing]
        expected.step({name: gradient(name, SHAPES[name][0], step) for name in names})
    assert_right_everywhere(run_ranks(ranks, rank), expected)


@pytest.mark.parametrize(("layout", "ranks"), [*ENGINES[:2], *ENGINES[3:], ("fsdp1-hybrid", 4)])
def test_a_gradient_missing_on_one_rank_is_an_error_on_all(layout, ranks):
    def rank():
        job = start(layout)
        job.optimizer.state_dict()
        for step in range(3):
            before = snapshot(job.optimizer)
            job.loss(99).backward()
            if last_holder(job, "tall"):
                job.probe.weights()["tall"].grad = None
            with pytest.raises(RuntimeError, match=r"tall.weight had a gradient on \d of its"):
                job.optimizer.step()
            job.optimizer.zero_grad()
            assert_identical(snapshot(job.optimizer), before)
            job.train(step)
        return job.weights()

    assert_right_everywhere(run_ranks(ranks, rank))


def test_freezing_a_layer_on_one_rank_is_an_error_on_all():
    def rank():
        job = start("ddp")
        job.train(0)
        job.loss(1).backward()
        if dist.get_rank() == 1:
            job.probe.weights()["tall"].requires_grad_(False).grad = None
        before = snapshot(job.optimizer)
        with pytest.raises(RuntimeError, match="only 1 of 3 ranks changed"):
            job.optimizer.step()
        assert_identical(snapshot(job.optimizer), before)

    run_ranks(3, rank)


def test_unfreezing_a_layer_on_all_ranks_trains_it():
    def rank():
        job = start("fsdp2")
        job.probe.weights()["tall"].requires_grad_(False)
        job.train(0)
        assert not job.optimizer.state[job.probe.weights()["tall"]]
        job.probe.weights()["tall"].requires_grad_(True)
        return trained(job, [1, 2])

    expected = reference([0], without=["tall"])
    for step in (1, 2):
        expected.step({name: gradient(name, shape, step) for name, (shape, _) in SHAPES.items()})
    assert_right_everywhere(run_ranks(2, rank), expected)


def mlp(width=8, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 2))


@pytest.mark.parametrize(
    ("build", "batch", "cause"),
    [
        (lambda rank: mlp(8 + rank), lambda rank: 1, "names, shapes .* process_group="),
        (lambda rank: mlp(seed=rank), lambda rank: 1, "weights differ.* process_group="),
        (lambda rank: mlp(), lambda rank: 1 + rank, "gradients differ.* process_group="),
    ],
)
def test_ranks_that_are_no_replicas_are_refused_on_all(build, batch, cause):
    def rank():
        model = build(dist.get_rank())
        optimizer = Muon(model)
        model(torch.ones(4) * batch(dist.get_rank())).sum().backward()
        before = copy_of(model)
        with pytest.raises(ValueError, match=cause):
            optimizer.step()
        assert_identical(copy_of(model), before)

    run_ranks(3, rank)


def copy_of(model):
    return [p.detach().clone() for p in model.parameters()]


def test_layouts_that_are_not_understood_are_refused():
    def rank():
        with pytest.raises(ValueError, match="use_orig_params=True"):
            make = lambda probe, model: Muon(model)  # noqa: E731
            engines.fsdp1(Probe(), make, CPU, use_orig_params=False)
        with pytest.raises(ValueError, match="model="):
            engines.fsdp1(Probe(), lambda _, m: Muon(m.parameters(), use_muon="by_shape"), CPU)
        with pytest.raises(ValueError, match="must include every rank"):
            start("fsdp2", process_group="local").train(0)

        model = mlp()
        optimizer = Muon(model)
        fully_shard(model)(torch.ones(4)).sum().backward()
        with pytest.raises(ValueError, match="build it after fully_shard"):
            optimizer.step()

        model = mlp()
        optimizer = Muon(model)
        fully_shard(model[1])
        model(torch.ones(4)).sum().backward()
        with pytest.raises(ValueError, match=r"1\.weight was replaced"):
            optimizer.step()

        job = start("ddp")
        if dist.get_rank() == 1:  # as a trainer's flat master copy would
            group = job.optimizer.param_groups[1]
            group["params"] = [torch.cat([p.detach().view(-1) for p in group["params"]])]
        with pytest.raises(ValueError, match="layout that Muon does not know"):
            job.train(0)

    run_ranks(2, rank)


def test_a_weight_that_changes_its_shape_is_refused():
    model = nn.Embedding(10, 8)
    optimizer = Muon(model)
    model.weight.grad = torch.ones(10, 8)
    optimizer.step()
    model.weight.data = torch.ones(14, 8)
    model.weight.grad = torch.ones(14, 8)
    with pytest.raises(ValueError, match="changed its shape"):
        optimizer.step()


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_lose_no_update(layout, dtype):
    shapes = {name: SHAPES[name] for name in ("square", "table", "in_out")}

    def rank():
        moved = []
        for probe in (Probe(shapes).to(dtype), Probe(shapes)):
            for weight in probe.parameters():
                weight.data.fill_(0.01953125)
            job = start(layout, probe, lr=2e-5, ns_coefficients=None)
            job.loss(0).backward()
            for _ in range(200):
                job.optimizer.step()
            moved.append({name: w - 0.01953125 for name, w in job.weights().items()})
        return moved

    (half, full), (other_rank, _) = run_ranks(2, rank)
    assert_identical(half, other_rank)
    for name in shapes:
        assert abs(half[name].norm() / full[name].norm() - 1) < 0.01
        assert (half[name] - full[name]).abs().max() <= 0.01953125 * torch.finfo(dtype).eps


def test_a_grad_scaler_skips_on_all_ranks_together():
    def rank():
        job, scaler = start("ddp", max_grad_norm=1.0), torch.amp.GradScaler("cpu", 1024.0)
        for step in (0, 99, 1, 2):
            scaler.scale(job.loss(step)).backward()
            if step == 99 and dist.get_rank() == 1:
                job.probe.weights()["tall"].grad[0, 0] = torch.inf
            if step == 2:
                scaler.unscale_(job.optimizer)
            scaler.step(job.optimizer)
            scaler.update(1024.0)
            job.optimizer.zero_grad()
        return job.weights()

    assert_right_everywhere(run_ranks(2, rank), reference(max_grad_norm=1.0))


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_extreme_gradients_give_the_same_matrix_update(factor):
    shapes = {name: SHAPES[name] for name in ("square", "tall")}
    job = engines.single(Probe(shapes), maker(), CPU)
    (job.loss(0) * factor).backward()
    job.optimizer.step()
    expected = reference([0], shapes)
    expected.assert_matches(job.weights())
    assert job.optimizer.grad_norm.item() / factor == pytest.approx(expected.norm)


def test_a_gradient_that_would_overflow_adamws_state_is_skipped_unless_clipped(caplog):
    for max_grad_norm, skipped in [(None, 1), (1.0, 0)]:
        job = engines.single(Probe(), maker(max_grad_norm=max_grad_norm), CPU)
        (job.loss(0) * 1e25).backward()
        with caplog.at_level(logging.WARNING):
            job.optimizer.step()
        assert job.optimizer.skipped_steps == skipped
        assert all(tensor.isfinite().all() for tensor in snapshot(job.optimizer))


def test_zero_gradients_give_a_zero_update_and_with_a_zero_rate_change_nothing():
    job = engines.single(Probe(), maker(weight_decay=0.0, ns_coefficients=None), CPU)
    before = job.weights()
    (job.loss(0) * 0).backward()
    job.optimizer.step()
    assert_identical(job.weights(), before)

    job.train(1)
    before = snapshot(job.optimizer)
    for group in job.optimizer.param_groups:
        group["lr"] = 0.0
    (job.loss(0) * 0).backward()
    job.optimizer.step()
    assert_identical(snapshot(job.optimizer), before)
    assert job.optimizer.skipped_steps == 0


@pytest.mark.parametrize("options", [{}, {"nesterov": False}, {"max_grad_norm": 0.1}])
def test_gradients_are_never_written(options):
    job = engines.single(Probe(), maker(**options), CPU)
    job.loss(0).backward()
    job.optimizer.step()
    for name, weight in job.probe.weights().items():
        assert_identical(weight.grad, gradient(name, SHAPES[name][0], 0))
    reference([0], **options).assert_matches(job.weights())
