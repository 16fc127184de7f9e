import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from muon_dist import Muon, param_groups
from muon_dist.routing import route_model
from tests.ranks import run_ranks
from tests.routing.common import module


def build():
    blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2))
    blocks[0].experts = module(weight=(2, 16, 8))
    model = module(table=nn.Embedding(9, 8), blocks=blocks, out=nn.Linear(8, 3), lm=nn.Linear(8, 9))
    model.lm.weight = model.table.weight
    return model


def described(model, **overrides):
    return [{**g, "params": len(g["params"])} for g in param_groups(model, **overrides)]


def group_of(name, **overrides):
    return next(g for g in param_groups(build(), **overrides) if name in g["param_names"])


def test_groups_hold_each_parameter_once():
    model = build()
    groups = param_groups(model)
    pairs = [pair for g in groups for pair in zip(g["param_names"], g["params"], strict=True)]
    assert sorted((n, id(p)) for n, p in pairs) == sorted(
        (n, id(p)) for n, p in model.named_parameters()
    )
    whole = {"use_muon": True, "split": 1, "stacked": False, "transposed": False}
    assert [{k: v for k, v in g.items() if "param" not in k} for g in groups] == [
        {**whole, "split": 3},
        whole,
        {**whole, "stacked": True},
        {"use_muon": False},
        {"use_muon": False, "weight_decay": 0.0},
    ]


def test_groups_need_no_model_beside_them():
    first = build()
    for p in first.parameters():
        nn.init.normal_(p)
    second = copy.deepcopy(first)
    for a, b in zip(first.parameters(), second.parameters(), strict=True):
        a.grad = torch.randn_like(a)
        b.grad = a.grad.clone()
    Muon(first).step()
    Muon(param_groups(second)).step()
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_freezing_changes_nothing():
    model = build()
    model.blocks.requires_grad_(False)
    assert described(model) == described(build())


def test_overrides():
    qkv = "blocks.1.self_attn.in_proj_weight"
    assert group_of("out.weight", muon="out.weight")["use_muon"]
    assert group_of("table.weight", muon=["lm.weight"])["use_muon"]  # by its other name
    assert not group_of(qkv, adamw="blocks.1.*")["use_muon"]
    assert not group_of(qkv, adamw="module._orig_mod.blocks.1.*")["use_muon"]
    assert group_of(qkv, split={"*in_proj*": [16, 4, 4]})["split"] == (16, 4, 4)
    assert group_of(qkv, split={qkv: 1})["split"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"muon": "nothing*"}, "nothing"),
        ({"adamw": ["out.*", "blocks"]}, "'blocks' matches no parameter"),
        ({"split": {"qkv": 3}}, "qkv"),
        ({"muon": "out.*"}, "out.bias"),
        ({"muon": "out.weight", "adamw": "out.*"}, "out.weight is matched by both"),
        ({"muon": [torch.ones(2, 2)]}, "name globs"),
        ({"split": 3}, "dict"),
        ({"split": {"out.bias": 3}}, "no matrix"),
        ({"split": {"*linear1.weight": 2, "blocks.0.linear1.*": 4}}, "differently"),
        *(
            ({"split": {"*linear1.weight": bad}}, "linear1")
            for bad in (3, 0, 2.0, [8, 4], [17, -1])
        ),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(ValueError, match=message):
        param_groups(build(), **overrides)


def test_parameters_in_place_of_the_model():
    with pytest.raises(ValueError, match="needs the model"):
        param_groups(build().parameters())


def wrap_every_way():
    cpu, mesh = torch.device("cpu"), init_device_mesh("cpu", (dist.get_world_size(),))

    def fsdp1(m):
        return FullyShardedDataParallel(m, device_id=cpu, use_orig_params=True)

    def fsdp2(m):
        fully_shard(m, mesh=mesh)
        return m

    def compiled(m):
        return torch.compile(m, backend="eager")

    ddp = nn.parallel.DistributedDataParallel
    for inner, outer in [
        (checkpoint_wrapper, ddp),
        (compiled, compiled),
        (fsdp1, fsdp1),
        (fsdp2, fsdp2),
    ]:
        model = build()
        for i, block in enumerate(model.blocks):
            block.linear1 = inner(block.linear1)
            model.blocks[i] = inner(block)
        model = outer(model)
        assert list(route_model(model).values()) == list(route_model(build()).values())
        assert described(model, adamw="*.0.linear1.*") == described(build(), adamw="*.0.linear1.*")


def test_wrappers_change_nothing():
    run_ranks(2, wrap_every_way)
