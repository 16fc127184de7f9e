"""The model, the objective and the sampler, with no ranks."""

from dataclasses import replace

import pytest
import torch

from muon_dist.cli.arguments import load_config, new_parser
from muon_dist.dit.config import Config, FlowConfig, ModelConfig, OptimizerConfig
from muon_dist.dit.data import Batch, Spec
from muon_dist.dit.engine import make_optimizer
from muon_dist.dit.flow import generate, pose, total_loss
from muon_dist.dit.model import DiT, meta_model
from muon_dist.dit.trainer import learning_rate
from tests.driver.runs import ROOT

SPARSE = Spec("sparse", 3, 8, 1, 20, 4)


def muon_weights(model, **settings):
    groups = make_optimizer(OptimizerConfig(**settings), model).param_groups
    return {n: g.get("split", 1) for g in groups if g["use_muon"] for n in g["param_names"]}


def sparse_batch(lengths):
    torch.manual_seed(0)
    count, longest = len(lengths), max(lengths)
    mask = torch.arange(longest) < torch.tensor(lengths)[:, None]
    images = torch.rand(count, 4, 20, 20)
    coords = torch.randint(8, (count, longest, 3))
    return Batch(torch.randn(count, longest, 3), coords, mask, images, images)


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = DiT(Config(model=ModelConfig(12, 2, 2, 16, 10, 2)), SPARSE)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


def test_the_large_config_has_the_block_matrices_of_trellis2():
    config, _ = load_config([str(ROOT / "configs/trellis2-1.3b.yaml")], new_parser("train"))
    model = meta_model(config, Spec("dense", 8, 16, 1, 224, 4, feature_dim=1024))
    width, mlp, image = 1536, 8192, 1024
    block = [(3 * width, width), (2 * width, image), (mlp, width), (width, mlp)]
    block += [(width, width)] * 3
    shapes = [tuple(model.get_parameter(name).shape) for name in muon_weights(model)]
    assert sorted(shapes) == sorted(block * 30)
    assert model.get_parameter("blocks.29.cross_attn.k_rms_norm.gamma").shape == (12, 128)
    assert round(sum(p.numel() for p in model.parameters()) / 1e9, 1) == 1.3


def test_the_routing_keys_do_what_they_say():
    model, adaln = meta_model(Config()), "adaLN_modulation.1.weight"
    default = muon_weights(model)
    assert default["blocks.0.self_attn.to_qkv.weight"] == 3
    assert default["blocks.0.cross_attn.to_kv.weight"] == 2
    assert not {adaln, "input_layer.weight", "out_layer.weight"} & set(default)
    assert muon_weights(model, split=False) == dict.fromkeys(default, 1)
    assert set(muon_weights(model, muon=("adaLN*.weight",))) == {adaln, *default}
    assert all(n.startswith("blocks") for n in muon_weights(model, adamw=("image_encoder.*",)))
    assert not muon_weights(model, name="adamw")


def test_padding_changes_no_examples_loss(model):
    flow, batch = FlowConfig(), sparse_batch([9, 4])
    alone = [
        Batch(batch.tokens[[i], :n], batch.coords[[i], :n], None, *[batch.images[[i]]] * 2)
        for i, n in enumerate([9, 4])
    ]
    expected = sum(total_loss(model, flow, pose(flow, b, [i], 0)) for i, b in enumerate(alone))
    torch.testing.assert_close(total_loss(model, flow, pose(flow, batch, [0, 1], 0)), expected)


def test_the_image_matters_unless_it_is_hidden(model):
    flow = FlowConfig()
    shown = pose(flow, sparse_batch([5, 5]), [0, 1], 0)
    for seen, matters in ((1.0, True), (0.0, False)):
        problem = replace(shown, seen=torch.full((2,), seen))
        swapped = replace(problem, condition=problem.condition.flip(0))
        assert (total_loss(model, flow, problem) != total_loss(model, flow, swapped)) == matters


@pytest.mark.parametrize("target", ["velocity", "sample"])
def test_a_perfect_model_has_no_loss_and_guidance_extrapolates(target):
    flow = FlowConfig(target, condition_dropout=0.5)
    problem = replace(pose(flow, sparse_batch([6]), [0], 0), seen=torch.ones(1))

    def perfect(x, time, coords, mask, condition, seen):  # with no image, it expects zeros
        clean = problem.tokens * seen
        return (x - clean) / time if target == "velocity" else clean

    assert total_loss(perfect, flow, problem) < 1e-10
    for guidance in (1, 3):
        tokens = generate(perfect, replace(flow, guidance=guidance), problem)
        torch.testing.assert_close(tokens, guidance * problem.tokens)


def test_timesteps_are_logit_normal_and_images_drop_out_at_the_given_rate():
    flow = FlowConfig(time_mean=1.0, time_std=0.5, condition_dropout=0.1)
    problem = pose(flow, sparse_batch([1] * 2000), range(2000), 0)
    assert problem.time.logit().mean() == pytest.approx(1.0, abs=0.05)
    assert problem.time.logit().std() == pytest.approx(0.5, abs=0.05)
    assert problem.seen.mean() == pytest.approx(0.9, abs=0.03)


def test_the_rate_rises_holds_and_falls():
    config = Config(steps=8, optimizer=OptimizerConfig(lr=4, warmup_steps=2, decay_fraction=0.5))
    assert [learning_rate(config, step) for step in range(8)] == [2, 4, 4, 4, 4, 3, 2, 1]
