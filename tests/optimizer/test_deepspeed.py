import json
from pathlib import Path

import pytest
import torch
from torch import nn

from muon_dist import Muon
from muon_dist.selftest import engines
from muon_dist.selftest.probe import SHAPES, Probe
from tests.optimizer.common import CPU, OPTIONS, assert_right_everywhere, maker, reference
from tests.optimizer.zero import BF16, FP16, OFFLOAD, deepspeed, master_weights, start_zero
from tests.ranks import run_ranks
from tests.reference import assert_identical

ACCUMULATE = {"gradient_accumulation_steps": 2}
MODES = {
    **{f"{stage}": (stage, {}, {}) for stage in range(4)},
    **{f"{stage}-bf16": (stage, {}, BF16) for stage in range(4)},
    **{f"{stage}-fp16": (stage, {}, FP16) for stage in (1, 2, 3)},
    "0-fp16": (0, {}, {"fp16": {"enabled": True, "loss_scale": 1}}),
    **{f"{stage}-accumulate": (stage, {}, ACCUMULATE) for stage in range(4)},
    **{f"{stage}-clip": (stage, {}, {"gradient_clipping": 1.0}) for stage in range(4)},
    **{f"{stage}-offload": (stage, OFFLOAD, BF16 | ACCUMULATE) for stage in (1, 2, 3)},
    "1-bf16-fp32-sums": (1, {}, BF16 | ACCUMULATE | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "2-round-robin": (2, {"round_robin_gradients": True}, {}),
    "2-round-robin-offload": (2, {"round_robin_gradients": True, **OFFLOAD}, {}),
    "3-offload-param": (3, {"offload_param": {"device": "cpu"}, **OFFLOAD}, {}),
    "3-sub-groups": (3, {"sub_group_size": 40}, {}),
}


def trained(job):
    for step in range(3):
        job.train(step)
    return master_weights(job)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_gives_the_reference_update(mode):
    clip = MODES[mode][2].get("gradient_clipping")
    by_rank = run_ranks(3, lambda: trained(start_zero(*MODES[mode])))
    assert_right_everywhere(by_rank, reference(max_grad_norm=clip))


def test_zero_init():
    assert_right_everywhere(run_ranks(3, lambda: trained(start_zero(3, init=True))))


@pytest.mark.parametrize(("stage", "config"), [(0, BF16), (1, {}), (2, BF16), (3, {})])
def test_one_group_with_both_rules_and_frozen_parameters(stage, config):
    shapes = {
        name: (shape, {"use_muon": keys["use_muon"]})
        for name, (shape, keys) in SHAPES.items()
        if keys["use_muon"] == (len(shape) > 1) and len(shape) != 3
    }
    frozen = ["tall", "gain"]

    def make(probe, model):
        for name in frozen:
            probe.weights()[name].requires_grad_(False)
        return Muon(probe.parameters(), use_muon="by_shape", **OPTIONS)

    def rank():
        job = engines.zero(Probe(shapes), make, CPU, stage, **config)
        still = {name: job.weights()[name] for name in frozen}
        for step in range(3):
            job.train(step)
        assert_identical(still, {name: job.weights()[name] for name in frozen})
        job.probe.shapes = {name: shapes[name] for name in shapes if name not in frozen}
        return master_weights(job)

    trainable = {name: shapes[name] for name in shapes if name not in frozen}
    assert_right_everywhere(run_ranks(3, rank), reference(shapes=trainable))


@pytest.mark.parametrize("stage", [2, 3])
def test_state_stays_sharded_and_whole_matrices_stay_at_home(stage):
    shapes = {f"w{i}": ((12, 8), {"use_muon": True}) for i in range(6)}

    def rank():
        job = start_zero(stage, probe=lambda: Probe(shapes))
        job.train(0)
        calls = []
        real = torch.distributed.all_to_all_single
        torch.distributed.all_to_all_single = lambda *a, **k: calls.append(a) or real(*a, **k)
        job.optimizer._forget_programs()
        job.train(1)
        (state,) = job.optimizer.state.values()
        held = sum(value.untyped_storage().nbytes() for value in state.values())
        return (
            held,
            sum(sent.numel() for _, sent, *splits in calls if splits),
            job.optimizer.summary(),
        )

    for held, sent, summary in run_ranks(3, rank):
        assert held <= 2 * 96 * 4 + 8
        assert sent == (0 if stage == 2 else 2 * 2 * 96 * 2 // 3)
        assert "ZeRO" in summary


@pytest.mark.parametrize("stage", [2, 3])
def test_steady_steps_reuse_their_views(stage):
    def rank():
        job = start_zero(stage)
        trained(job)
        jobs = [program._jobs for _, program in job.optimizer._programs.values()]
        job.model.optimizer.state_dict()
        job.train(3)
        later = [program._jobs for _, program in job.optimizer._programs.values()]
        assert len(jobs) > 1
        assert all(a is b for a, b in zip(jobs, later, strict=True))

    run_ranks(2, rank)


def tagged(attribute, value):
    def probe():
        model = Probe()
        setattr(model.weights()["square"], attribute, value)
        return model

    return probe


@pytest.mark.parametrize(
    ("stage", "arguments", "cause"),
    [
        (2, {"max_grad_norm": 1.0}, "gradient_clipping"),
        (0, {"config": BF16, "max_grad_norm": 1.0}, "gradient_clipping"),
        (1, {"probe": tagged("use_muon", True)}, "orthogonalize its gradient itself"),
        (0, {"probe": tagged("tensor_model_parallel", True)}, "tensor parallelism"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(stage, arguments, cause):
    def rank():
        with pytest.raises(ValueError, match=cause):
            start_zero(stage, **arguments).train(0)

    run_ranks(2, rank)


def test_moe_groups_are_refused_by_name():
    def rank():
        from deepspeed.moe.layer import MoE

        deepspeed.init_distributed("gloo")
        with pytest.raises(ValueError, match="MoE"):
            Muon(nn.Sequential(nn.Linear(4, 4), MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)))

    run_ranks(2, rank)


def test_weights_overwritten_behind_deepspeeds_back_are_noticed():
    def rank():
        job = start_zero(2, config=BF16)
        job.probe.weights()["square"].data.add_(1)
        with pytest.raises(ValueError, match=r"master copy of .* differs"):
            job.train(0)

    run_ranks(2, rank)


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("configs/deepspeed/*.json")))
def test_the_shipped_configs_train(path):
    config = json.loads(path.read_text())
    for offload in ("offload_optimizer", "offload_param"):
        config["zero_optimization"].get(offload, {})["pin_memory"] = False
    config["zero_optimization"]["reduce_bucket_size"] = 4096  # the default takes a gigabyte

    def rank():
        probe = Probe()
        optimizer = maker()(probe, probe)
        engine, *_ = deepspeed.initialize(model=probe, optimizer=optimizer, config=config)
        return trained(engines.DeepSpeedJob(probe, engine, optimizer, CPU))

    assert_right_everywhere(
        run_ranks(2, rank), reference(max_grad_norm=config["gradient_clipping"])
    )


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("config", [{}, BF16])
def test_one_bad_element_on_one_rank_changes_nothing_anywhere(stage, config):
    def rank():
        job = start_zero(stage, config=config)
        job.train(0)
        spoil = lambda grad: grad.index_fill(0, torch.tensor(0), torch.nan)  # noqa: E731
        hook = job.probe.weights()["tall"].register_hook(spoil if job.data_rank else torch.clone)
        job.train(99)
        hook.remove()
        job.train(1)
        job.train(2)
        return master_weights(job), job.model.skipped_steps + job.optimizer.skipped_steps.item()

    weights, skipped = zip(*run_ranks(2, rank), strict=True)
    assert_right_everywhere(weights)
    assert skipped == (1, 1)
