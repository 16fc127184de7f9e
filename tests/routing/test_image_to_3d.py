"""The image-to-3D models that Muon is meant for, rebuilt from their dimensions."""

import pytest
import torch
from torch import nn
from torch.nn import Linear

from muon_dist.routing import route_model
from tests.routing.common import check, mlp, module


@pytest.fixture(autouse=True)
def on_meta():
    with torch.device("meta"):
        yield


def trellis(depth, d, heads, hidden, shared_modulation):
    def gains():
        shape = (heads, d // heads)
        return {f"{x}_rms_norm": module("MultiHeadRMSNorm", gamma=shape) for x in "qk"}

    def modulation(wanted):
        return {"adaLN_modulation": nn.Sequential(nn.SiLU(), Linear(d, 6 * d))} if wanted else {}

    def block():
        return module(
            "ModulatedTransformerCrossBlock",
            norm2=nn.LayerNorm(d),
            self_attn=module(to_qkv=Linear(d, 3 * d), **gains(), to_out=Linear(d, d)),
            cross_attn=module(
                to_q=Linear(d, d), to_kv=Linear(1024, 2 * d), **gains(), to_out=Linear(d, d)
            ),
            mlp=module(mlp=mlp(d, hidden, d)),
            **modulation(not shared_modulation),
        )

    return module(
        num_heads=heads,
        t_embedder=module(mlp=mlp(256, d, d)),
        **modulation(shared_modulation),
        input_layer=Linear(8, d),
        blocks=nn.ModuleList(block() for _ in range(depth)),
        out_layer=Linear(d, 8),
    )


@pytest.mark.parametrize(
    ("dimensions", "count"), [((30, 1536, 12, 8192, True), 210), ((24, 1024, 16, 4096, False), 168)]
)
def test_trellis(dimensions, count):
    adamw = "t_embedder adaLN input_layer out_layer gamma"
    found = check(trellis(*dimensions), adamw, {"to_qkv": 3, "to_kv": 2})
    assert sum(route.use_muon for route in found.values()) == count
    assert not any(route.decay for name, route in found.items() if name.endswith("gamma"))


def test_hunyuan3d():
    d = 2048

    def attention(context):
        kv = {"to_k": Linear(context, d), "to_v": Linear(context, d)}
        return module(to_q=Linear(d, d), **kv, out_proj=Linear(d, d))

    def expert():
        return module(
            net=nn.ModuleList([module(proj=Linear(d, 4 * d)), nn.Dropout(), Linear(4 * d, d)])
        )

    def block(i):
        parts = {"attn1": attention(d), "attn2": attention(1024)}
        if i > 10:
            parts["skip_linear"] = Linear(2 * d, d)
        if i < 15:
            return module(**parts, mlp=module(fc1=Linear(d, 4 * d), fc2=Linear(4 * d, d)))
        experts = nn.ModuleList(expert() for _ in range(8))
        gate = module("MoEGate", weight=(8, d))
        return module(**parts, moe=module(experts=experts, gate=gate, shared_experts=expert()))

    model = module(
        x_embedder=Linear(64, d),
        t_embedder=module(mlp=mlp(d, 4 * d, d)),
        blocks=nn.ModuleList(map(block, range(21))),
        final_layer=module(norm_final=nn.LayerNorm(d), linear=Linear(d, 64)),
    )
    found = check(model, r"_embedder moe\.gate final_layer")
    assert found["blocks.20.moe.gate.weight"].reason == "router"
    assert sum(route.use_muon for route in found.values()) == 316


def test_dit_xl():
    model = pytest.importorskip("diffusers").DiTTransformer2DModel()
    check(model, r"pos_embed norm1\.emb norm1\.linear proj_out_")
    assert sum(route.use_muon for route in route_model(model).values()) == 168


def test_a_convolutional_image_encoder_is_hidden_past_its_first_layer():
    convs = nn.Sequential(nn.Conv2d(3, 24, 4), nn.Conv2d(24, 48, 4), nn.Conv2d(48, 96, 4))
    model = module(
        t_embedder=mlp(64, 96, 96),
        image_encoder=convs,
        input_layer=Linear(8, 96),
        blocks=nn.ModuleList([mlp(96, 384, 96)]),
        out_layer=Linear(96, 8),
    )
    check(model, r"t_embedder image_encoder\.0 _layer")
