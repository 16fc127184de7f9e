import sys

import pytest

from muon_dist.selftest.probe import SHAPES, Probe
from tests.optimizer.common import assert_right_everywhere, reference
from tests.optimizer.zero import BF16, OFFLOAD, deepspeed, master_weights, start_zero
from tests.ranks import run_ranks
from tests.reference import assert_identical


def trained(job, steps):
    for step in steps:
        job.train(step)
    return master_weights(job)


@pytest.mark.parametrize(
    "mode", [(0, {}, BF16), (1, {}, {}), (2, OFFLOAD, BF16), (3, {"sub_group_size": 40}, BF16)]
)
def test_deepspeeds_own_checkpoint_resumes_bit_for_bit(tmp_path, mode):
    def rank():
        job = start_zero(*mode)
        trained(job, range(2))
        job.model.save_checkpoint(tmp_path)
        resumed = start_zero(*mode)
        resumed.model.load_checkpoint(tmp_path)
        assert_identical(trained(resumed, range(2, 4)), trained(job, range(2, 4)))

    run_ranks(3, rank)


def save_universal(folder, stage):
    def saving():
        job = start_zero(stage)
        trained(job, range(2))
        job.model.save_checkpoint(folder, tag="zero")

    def converting():
        from deepspeed.checkpoint import ds_to_universal

        if hasattr(ds_to_universal, "aio_io"):  # where libaio is, it would compile for minutes
            ds_to_universal.aio_io._available = False
        sys.argv = ["", f"--input_folder={folder}/zero", f"--output_folder={folder}/universal"]
        sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        ds_to_universal.main(ds_to_universal.parse_arguments())

    run_ranks(3, saving)
    run_ranks(1, converting)


def load_universal(folder, stage, **arguments):
    job = start_zero(stage, config={"checkpoint": {"load_universal": True}}, **arguments)
    job.model.load_checkpoint(folder, tag="universal")
    return trained(job, range(2, 4))


@pytest.mark.skipif(
    (deepspeed.__version_major__, deepspeed.__version_minor__) < (0, 20),
    reason="its loader fails on a change of stage, and on a rank that holds only padding",
)
@pytest.mark.parametrize("first", [2, 3])
def test_universal_checkpoints_change_size_and_stage(tmp_path, first):
    save_universal(tmp_path, first)
    for second in (2, 3):
        by_rank = run_ranks(2, load_universal, tmp_path, second)
        assert_right_everywhere(by_rank, reference(range(4)))

    def routed_otherwise():
        shapes = {**SHAPES, "qkv": ((21, 8), {"use_muon": True, "split": 7})}
        with pytest.raises(ValueError, match="routes 1 parameters otherwise"):
            load_universal(tmp_path, first, probe=lambda: Probe(shapes))

    run_ranks(2, routed_otherwise)
