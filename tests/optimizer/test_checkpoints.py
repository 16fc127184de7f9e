"""Each engine's own checkpoint tools, with no step of ours."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from muon_dist import Muon, param_groups
from muon_dist.selftest import engines
from muon_dist.selftest.probe import Probe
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
from tests.reference import JORDAN, assert_identical

BEFORE, AFTER = range(2), range(2, 4)


def require_checkpoints(*layouts):
    if "fsdp1" in layouts and torch.__version__ < "2.7":
        pytest.skip("this torch can't load FSDP1's shards on a rank that has none")


def through_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def save(job, folder):
    model, optimizer = get_state_dict(job.model, job.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)


def load(job, folder):
    model, optimizer = get_state_dict(job.model, job.optimizer)
    state = {"model": model, "optimizer": optimizer}
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
    dcp.load(state, checkpoint_id=folder, planner=planner)
    set_state_dict(job.model, job.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    return job


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rank_zero_alone_saves_under_ddp(tmp_path, dtype):
    def rank():
        job = start("ddp", Probe().to(dtype))
        trained(job, BEFORE)
        if dist.get_rank() == 0:
            torch.save((job.probe.state_dict(), job.optimizer.state_dict()), tmp_path / "saved.pt")
        dist.barrier()
        resumed = start("ddp", Probe().to(dtype), lr=123.0)
        model, optimizer = torch.load(tmp_path / "saved.pt", weights_only=True)
        resumed.probe.load_state_dict(model)
        resumed.optimizer.load_state_dict(optimizer)
        assert_identical(trained(resumed, AFTER), trained(job, AFTER))
        assert_identical(snapshot(resumed.optimizer), snapshot(job.optimizer))
        return {v.dtype for state in resumed.optimizer.state.values() for v in state.values()}

    assert run_ranks(3, rank) == [{torch.float32}] * 3


@pytest.mark.parametrize(
    ("layout", "ranks"), [("ddp", 2), ("fsdp2", 3), ("fsdp2-tp", 4), ("hsdp", 4), ("fsdp1", 3)]
)
def test_distributed_checkpoints_resume_bit_for_bit(tmp_path, layout, ranks):
    require_checkpoints(layout)

    def rank():
        job = start(layout)
        trained(job, BEFORE)
        save(job, tmp_path)
        assert_identical(trained(load(start(layout), tmp_path), AFTER), trained(job, AFTER))

    run_ranks(ranks, rank)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("fsdp2", "fsdp2"),
        ("ddp", "fsdp2"),
        ("fsdp2", "ddp"),
        ("fsdp1", "fsdp1"),
        ("fsdp1", "fsdp2"),
    ],
)
def test_distributed_checkpoints_change_size_and_engine(tmp_path, first, second):
    require_checkpoints(first, second)

    def saving():
        job = start(first)
        trained(job, BEFORE)
        save(job, tmp_path)

    run_ranks(3, saving)
    by_rank = run_ranks(2, lambda: trained(load(start(second), tmp_path), AFTER))
    assert_right_everywhere(by_rank, reference(range(4)))


@pytest.mark.parametrize("flatten", [False, True])
def test_full_state_dicts_of_half_weights_under_fsdp2(flatten):
    options = StateDictOptions(full_state_dict=not flatten, flatten_optimizer_state_dict=flatten)

    def rank():
        job, resumed = (start("fsdp2", Probe().bfloat16()) for _ in range(2))
        trained(job, BEFORE)
        model, state = copy.deepcopy(get_state_dict(job.model, job.optimizer, options=options))
        saved = {"model_state_dict": model, "optim_state_dict": state}
        if flatten:
            with pytest.raises(ValueError, match="before loading"):
                set_state_dict(resumed.model, resumed.optimizer, **saved, options=options)
            get_state_dict(resumed.model, resumed.optimizer)
        set_state_dict(resumed.model, resumed.optimizer, **saved, options=options)
        assert_identical(trained(resumed, AFTER), trained(job, AFTER))

    run_ranks(2, rank)


@pytest.mark.parametrize("ranks", [3, 2])
def test_fsdp1s_own_optimizer_state_dict(ranks):
    def saving():
        job = start("fsdp1")
        trained(job, BEFORE)
        # On a CPU, "offloading" makes torch return one buffer for both moments, AdamW's too.
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        FSDP.set_state_dict_type(job.model, StateDictType.FULL_STATE_DICT, None, config)
        saved = through_bytes(
            (job.model.state_dict(), FSDP.optim_state_dict(job.model, job.optimizer))
        )
        return saved, trained(job, AFTER)

    (model, state), unbroken = run_ranks(3, saving)[0]

    def loading():
        job = start("fsdp1")
        job.model.load_state_dict(model)
        job.optimizer.load_state_dict(
            FSDP.optim_state_dict_to_load(job.model, job.optimizer, state)
        )
        return trained(job, AFTER)

    by_rank = run_ranks(ranks, loading)
    assert_right_everywhere(by_rank, reference(range(4)))
    if ranks == 3:
        assert_identical(by_rank[0], unbroken)


def test_state_has_its_keys_before_any_gradient_and_asking_for_it_changes_nothing():
    def rank():
        job = start("fsdp2")
        assert not any(job.optimizer.state.values())
        _, fresh = get_state_dict(job.model, job.optimizer)
        keys = {name: sorted(state) for name, state in fresh["state"].items()}
        weights = trained(job)
        _, later = get_state_dict(job.model, job.optimizer)
        assert keys == {name: sorted(state) for name, state in later["state"].items()}
        return weights

    assert_right_everywhere(run_ranks(3, rank))


def transformer(width=8):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(width, 2, 12) for _ in range(2)]
    return nn.Sequential(nn.Linear(3, width), *layers, nn.Linear(width, 2))


def stepped(model, optimizer):
    model(torch.ones(2, 3)).square().sum().backward()
    optimizer.step()
    return optimizer


def damaged(state):
    del state["state"][max(state["state"])]["exp_avg_sq"]
    return state


def later_format(state):
    for group in state["param_groups"]:
        group["routing"] = group["routing"].replace('"format":1', '"format":2')
    return state


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda m: stepped(m, torch.optim.AdamW(m.parameters())).state_dict(), "AdamW's"),
        (lambda m: stepped(o := transformer(6), Muon(o)).state_dict(), r"\(18, 6\).*\(24, 8\)"),
        (lambda m: Muon(m, use_muon=False).state_dict(), "routes 8 parameters otherwise"),
        (lambda m: damaged(stepped(m, Muon(m)).state_dict()), "lacks exp_avg_sq"),
        (lambda m: later_format(Muon(m).state_dict()), "later muon_dist"),
    ],
)
def test_other_state_is_refused_with_nothing_overwritten(saved, cause):
    model = transformer()
    optimizer = stepped(model, Muon(model, lr=0.5))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(saved(transformer()))
    assert_identical(snapshot(optimizer), before)
    assert {group["lr"] for group in optimizer.param_groups} == {0.5}


def test_the_override_in_the_error_matches_the_checkpoint():
    model = transformer()
    routed = param_groups(
        model, muon=["0.weight"], adamw=["1.linear2.weight"], split={"2.self*in_proj_weight": 1}
    )
    saved = stepped(model, Muon(routed, model=model)).state_dict()
    with pytest.raises(ValueError, match="param_groups") as error:
        Muon(model).load_state_dict(saved)
    optimizer = Muon(eval(str(error.value).partition("optimizer from ")[2]), model=model)
    optimizer.load_state_dict(saved)
    assert_identical(optimizer.state_dict()["state"], saved["state"])


def test_loading_into_a_running_optimizer_rewinds_it():
    job = engines.single(Probe(), maker(), CPU)
    trained(job, BEFORE)
    model, state = through_bytes((job.probe.state_dict(), job.optimizer.state_dict()))
    unbroken = trained(job, AFTER)
    job.probe.load_state_dict(model)
    job.optimizer.load_state_dict(state)
    assert_identical(trained(job, AFTER), unbroken)


def test_coefficients_given_as_a_tensor_survive_a_load():
    job = engines.single(Probe(), maker(ns_coefficients=torch.tensor(JORDAN)), CPU)
    trained(job, BEFORE)
    job.optimizer.load_state_dict(through_bytes(job.optimizer.state_dict()))
    reference(range(4)).assert_matches(trained(job, AFTER))


def test_format_1_loads():
    """A literal copy of the stored format, which later releases must still open."""
    options = {
        "lr": 0.5,
        "weight_decay": 0.0,
        "momentum": 0.95,
        "nesterov": True,
        "eps": 1e-8,
        "betas": (0.9, 0.95),
        "adjust_lr_fn": "none",
        "use_muon": "by_shape",
        "ns_coefficients": None,
        "ns_steps": None,
        "ns_dtype": None,
        "routing": '{"format":1,"group":0,"parameters":'
        '[["weight",[2,3],[[2],false,false]],["bias",[2],null]]}',
    }
    moments = {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2), "step": torch.tensor(7.0)}
    state = {0: {"exp_avg": torch.ones(2, 3)}, 1: moments}
    optimizer = Muon(nn.Linear(3, 2).named_parameters(), use_muon="by_shape")
    optimizer.load_state_dict({"state": state, "param_groups": [{**options, "params": [0, 1]}]})
    assert_identical(optimizer.state_dict()["state"], state)
    assert optimizer.param_groups[0]["routing"] == options["routing"]
