"""One loss curve, whatever the engine and the number of ranks, and across a change of either."""

import shutil

import pytest
import torch

from tests.driver.runs import assert_same_run, attempt, column, refusal, train

ROUNDING = 1e-4
SLOW = pytest.mark.slow
ZERO = "--engine deepspeed --zero_stage"


@pytest.fixture(autouse=True)
def _import_first(request):
    if "deepspeed" in request.node.name:
        request.getfixturevalue("deepspeed")


def rewound(run, target):
    """A copy of the run as a crash before its second checkpoint would have left it."""
    shutil.copytree(run, target)
    shutil.rmtree(target / "checkpoints" / "step-00000006")
    return target


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ("--engine ddp --micro_batch_size 1", 3),
        ("--engine fsdp2 --activation_checkpointing true", 3),
        pytest.param("--engine fsdp2 --shard_size 2 --micro_batch_size 1", 4, marks=SLOW),
        pytest.param(f"{ZERO} 0", 2, marks=SLOW),
        pytest.param(f"{ZERO} 1", 2, marks=SLOW),
        (f"{ZERO} 2 --micro_batch_size 2", 2),
        (f"{ZERO} 3 --micro_batch_size 1 --activation_checkpointing true", 3),
    ],
)
def test_matches_one_process_and_resumes_to_the_bit(options, ranks, reference, tmp_path):
    unbroken = train(tmp_path / "unbroken", options, ranks)
    assert_same_run(unbroken, reference, ROUNDING)
    assert_same_run(train(rewound(unbroken, tmp_path / "resumed"), options, ranks), unbroken)


def test_a_run_moves_between_fsdp2_deepspeed_and_ddp(reference, tmp_path):
    run, constant = tmp_path / "run", "--optimizer.decay_fraction 0 --steps"
    legs = [("--engine fsdp2", 3), (f"{ZERO} 3", 2), (f"{ZERO} 2", 3), ("--engine ddp", 2)]
    for leg, (options, ranks) in enumerate(legs, start=1):
        train(run, f"{constant} {3 * leg} {options}", ranks)
    assert_same_run(run, train(tmp_path / "alone", f"{constant} 12"), ROUNDING)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "deepspeed --zero_stage 3"])
def test_bfloat16_follows_float32(engine, reference, tmp_path):
    run = train(tmp_path, f"--precision bfloat16 --engine {engine}", 2)
    assert column(run, "loss") != column(reference, "loss")
    torch.testing.assert_close(column(run, "loss"), column(reference, "loss"), rtol=0.02, atol=0)


def test_adamw_baseline_differs_from_muon_but_not_between_engines(reference, tmp_path):
    alone = train(tmp_path / "alone", "--optimizer adamw")
    assert_same_run(train(tmp_path / "two", "--optimizer adamw --engine fsdp2", 2), alone, ROUNDING)
    assert column(alone, "loss")[0] == column(reference, "loss")[0]
    assert column(alone, "loss")[-1] != column(reference, "loss")[-1]


def test_more_ranks_than_examples(tmp_path):
    alone = train(tmp_path / "alone", "--batch_size 2 --eval.examples 2")
    three = train(tmp_path / "three", "--batch_size 2 --eval.examples 2", 3)
    assert_same_run(three, alone, ROUNDING)


def test_a_shard_size_that_does_not_divide_the_ranks_is_refused(tmp_path):
    for outcome in attempt(tmp_path, "--engine fsdp2 --shard_size 2", 3):
        assert "shard_size (2) must divide" in refusal(outcome)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_compiled_blocks_give_the_same_curve(engine, reference, tmp_path):
    options = f"--compile true --activation_checkpointing true --engine {engine}"
    assert_same_run(train(tmp_path, options, 2), reference, 10 * ROUNDING)
