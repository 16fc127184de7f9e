"""Small models written the many ways that people write them."""

import pytest
from torch import nn
from torch.nn import Conv2d, Linear, ModuleList, Sequential
from torch.nn.utils import parametrizations

from muon_dist.routing import route_by_shape
from tests.routing.common import check, mlp, module, on_muon, routes

D = 16


def odd_block():
    """A transformer block in which no name means anything."""
    return module(
        see=module(n_heads=2, a=Linear(D, 3 * D), z=Linear(D, D)),
        think=module(p=Linear(D, 8 * D), r=Linear(4 * D, D)),
        steer=Linear(D, 6 * D),
    )


STACKS = {
    "list": lambda: {"tower": ModuleList([odd_block(), odd_block()])},
    "one block": lambda: {"tower": ModuleList([odd_block()])},
    "sequential": lambda: {"tower": Sequential(odd_block(), odd_block())},
    "dict": lambda: {"tower": nn.ModuleDict({"0": odd_block(), "1": odd_block()})},
    "attributes": lambda: {"floor1": odd_block(), "floor2": odd_block()},
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("channels", [5, D])
@pytest.mark.parametrize("is_nested", [False, True])
def test_unusual_names(stack, channels, is_nested):
    ends = {"door": Linear(channels, D), "clock": mlp(7, D, D)}
    model = module(**ends, **STACKS[stack](), roof=Linear(D, channels))
    model = module(net=model) if is_nested else model
    check(model, "door clock steer roof", {r"see\.a": 3, r"think\.p": 2})


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: Linear(4, 3), {"weight"}),
        (lambda: Linear(4, 1), {"weight"}),
        (lambda: module(theta=(2, 2)), {"theta"}),
        (lambda: mlp(4, 8, 2), {"0", "2"}),
        (lambda: mlp(4, 8, 8, 2), {"2"}),
        (lambda: mlp(8, 8, 8, 8, 8), {"2", "4"}),
        (lambda: module(classifier=mlp(4, 9, 7, 5, 4)), {"classifier.2", "classifier.4"}),
        (lambda: module(layers=ModuleList(mlp(4, 8, 8, 2))), {"layers.2"}),
        (lambda: Sequential(nn.Embedding(9, 4), Linear(4, 9)), {"1"}),
        (lambda: Sequential(nn.Embedding(9, 4), Linear(4, 6), Linear(6, 9)), {"1"}),
        (lambda: module(a=Linear(5, D), b=Linear(D, D), pi=Linear(D, 4), v=Linear(D, 1)), {"b"}),
        (
            lambda: module(
                c1=Conv2d(1, 4, 3), c2=Conv2d(4, 8, 3), f1=Linear(200, 7), f2=Linear(7, 3)
            ),
            {"c2", "f1"},
        ),
        (lambda: module(ws=nn.ParameterList(Linear(8, 8).weight for _ in "abc")), {"ws.1"}),
        (lambda: nn.LayerNorm((4, 4)), set()),
        (lambda: nn.ReLU(), set()),
    ],
)
def test_models_without_blocks(build, expected):
    assert on_muon(build()) == expected


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.MultiheadAttention(D, 2),
        lambda: nn.TransformerEncoderLayer(D, 2, 3 * D),
        lambda: nn.TransformerDecoderLayer(D, 2, 2 * D),
        lambda: nn.Transformer(D, 2, 1, 2, D, batch_first=True),
    ],
)
def test_torch_attention_is_hidden_throughout(build):
    check(build(), "", {"in_proj_weight": 3})


def test_a_flat_block_alone():
    attention = {"qkv": Linear(D, 3 * D), "proj": Linear(D, D)}
    check(module(**attention, fc1=Linear(D, 3 * D), fc2=Linear(3 * D, D)), "", {"qkv": 3})


def test_one_flat_block_between_its_ends():
    model = module(
        first=Linear(5, D),
        attn=nn.MultiheadAttention(D, 2),
        fc1=Linear(D, 4 * D),
        fc2=Linear(4 * D, D),
        last=Linear(D, 5),
    )
    check(model, "first last", {"in_proj_weight": 3})


@pytest.mark.parametrize(("cls", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_gates(cls, gates):
    model = module(table=nn.Embedding(9, 8), rnn=cls(8, D, 2), decoder=Linear(D, 9))
    check(model, "table decoder", {"rnn": gates})


@pytest.mark.parametrize("head_first", [False, True])
def test_a_tied_head_is_a_table(head_first):
    parts = [("table", nn.Embedding(9, D)), ("body", mlp(D, D, D)), ("head", Linear(D, 9))]
    model = module(**dict(reversed(parts) if head_first else parts))
    model.head.weight = model.table.weight
    route = routes(model)["head.weight" if head_first else "table.weight"]
    assert not route.use_muon and not route.decay


def test_convolutions_are_one_matrix_each():
    inner = [Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 4, 2), nn.Conv1d(4, 16, 9)]
    found = check(Sequential(Conv2d(3, 8, 3), *inner, nn.Conv3d(16, 2, 1)), "^0 ^4")
    assert [name for name, route in found.items() if route.transposed] == ["2.weight"]
    assert not any(route.stacked for route in found.values())


@pytest.mark.parametrize("in_out", [False, True])
@pytest.mark.parametrize("hidden", [D // 2, D, 3 * D])
def test_stacked_experts(in_out, hidden):
    def stack(inputs, outputs):
        return (4, inputs, outputs) if in_out else (4, outputs, inputs)

    def block():
        bank = module(w13=stack(D, 2 * hidden), w2=stack(hidden, D), b2=(4, D))
        return module(mix=Linear(D, D), ffn=module(pick=Linear(D, 4), bank=bank))

    model = module(tokens=nn.Embedding(9, D), layers=ModuleList([block(), block()]))
    found = check(model, "tokens pick b2", {"w13": 2})
    for name in ("layers.1.ffn.bank.w13", "layers.1.ffn.bank.w2"):
        assert (found[name].stacked, found[name].transposed) == (True, in_out)


def test_an_experts_own_gate_is_no_router():
    def expert():
        return module("Expert", gate=Linear(D, 8), up=Linear(D, 8), down=Linear(8, D))

    def block():
        return module(gate=Linear(D, 2), experts=ModuleList([expert(), expert()]))

    check(Sequential(block(), block()), r"^\d\.gate")


def test_tables_and_gains_inside_blocks():
    def block():
        tables = {"scale_shift_table": (6, D), "registers": (1, 4, D), "rel_pos": (7, 8)}
        return module(**tables, norm=nn.LayerNorm((4, D)), w=(D, D), ff=mlp(D, 2 * D, D))

    found = check(ModuleList([block(), block()]), "table registers rel_pos norm")
    assert all(route.decay == route.use_muon for route in found.values())


def test_reparametrized_weights():
    model = mlp(4, 8, 8, 8, 2)
    parametrizations.weight_norm(model[0])
    parametrizations.weight_norm(model[2])
    parametrizations.spectral_norm(model[4])
    found = check(model, "^0 ^6 original0")
    assert not found["2.parametrizations.weight.original0"].decay


def test_adapters_follow_their_layer():
    def adapted(inputs, outputs):
        a, b = (nn.ModuleDict({"default": m}) for m in (Linear(inputs, 2), Linear(2, outputs)))
        return module(base_layer=Linear(inputs, outputs), lora_A=a, lora_B=b)

    def block():
        return module(attn=module(qkv=adapted(D, 3 * D), proj=adapted(D, D)))

    model = module(stem=adapted(3, D), blocks=ModuleList([block(), block()]), head=adapted(D, 5))
    check(model, "stem head", {"qkv.base_layer": 3})


def test_grouped_query_sizes_that_look_like_thirds():
    attention = module("Attention", qkv=Linear(D, 3 * D), out=Linear(2 * D, D))
    route = routes(attention)["qkv.weight"]
    assert (route.split, route.reason) == (1, "fused QKV, left whole: sizes uncertain")


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((), False), ((4,), False), ((1, 4), True), ((8, 1, 3, 3), True), ((1, 9, 4), False)],
)
def test_by_shape(shape, expected):
    assert route_by_shape("w", shape).use_muon == expected
