"""Nothing is lost, overwritten or silently misread."""

import fcntl
import json
import os
import resource
import shutil
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from muon_dist.dit import weights
from muon_dist.dit.checkpoint import _digest
from tests.driver.runs import (
    SMALL,
    assert_same_run,
    attempt,
    column,
    command,
    refusal,
    snapshot,
    train,
)
from tests.ranks import run_ranks

NEWEST = "checkpoints/step-00000006"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file", ["manifest.json", "rank-0-0.safetensors"])
@pytest.mark.parametrize("damage", [truncate, flip_a_bit, os.unlink])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(file, damage, finished, reference):
    damage(finished / NEWEST / file)
    with (finished / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    assert_same_run(train(finished), reference)
    assert len(list(finished.glob(f"{NEWEST}.damaged-*"))) == 1


def test_with_no_whole_checkpoint_it_stops_and_touches_nothing(finished):
    for file in finished.glob("checkpoints/*/*.safetensors"):
        truncate(file)
    before = snapshot(finished)
    for outcome in attempt(finished, ranks=2):
        assert f"{NEWEST}/rank-0-0.safetensors is truncated" in refusal(outcome)
    assert snapshot(finished) == before


def test_a_later_format_is_refused_and_not_skipped(finished):
    path = finished / NEWEST / "manifest.json"
    manifest = json.loads(path.read_text()) | {"format": 2}
    del manifest["sha256"]
    path.write_text(json.dumps(manifest | {"sha256": _digest(manifest)}))
    assert "has format 2" in refusal(*attempt(finished))


def test_only_the_last_few_are_kept_and_none_holds_a_pickle(tmp_path):
    run = train(tmp_path, "--checkpoint.every 1 --checkpoint.keep 2 --engine fsdp2", 2)
    kept = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert kept == ["step-00000005", "step-00000006"]
    assert {path.suffix for path in run.glob("checkpoints/*/*")} == {".json", ".safetensors"}


def test_tensorboard_shows_each_step_once_after_a_resume(finished):
    shutil.rmtree(finished / NEWEST)
    events = EventAccumulator(str(train(finished) / "tensorboard"))
    events.Reload()
    points = [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors("loss")]
    assert points == [(i, pytest.approx(x)) for i, x in enumerate(column(finished, "loss"), 1)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--seed 1", "seed is 0 and not 1"),
        ("--optimizer adamw", "optimizer.name is muon and not adamw"),
        ("--model.depth 1", "model.depth is 2 and not 1"),
        ("--steps 4", "at step 6, past steps = 4"),
    ],
)
def test_another_runs_folder_is_left_alone(options, cause, finished):
    before = snapshot(finished)
    assert cause in refusal(*attempt(finished, options))
    assert snapshot(finished) == before


def test_a_model_whose_checkpoints_were_cleared_away_is_not_trained_over(finished):
    shutil.rmtree(finished / "checkpoints")
    assert "trained model but no checkpoint" in refusal(*attempt(finished, "--steps 1"))


def test_an_extended_run_is_sampled_from_its_newest_weights(finished):
    early = (finished / "model.safetensors").read_bytes()
    late, _ = weights.load(train(finished, "--steps 9"))
    (finished / "model.safetensors").write_bytes(early)  # as if it had stopped before the export
    torch.testing.assert_close(weights.load(finished)[0].state_dict(), late.state_dict())


def test_a_users_own_file_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("steps: 3\n")
    assert "holds a config.yaml" in refusal(*attempt(tmp_path))
    assert (tmp_path / "config.yaml").read_text() == "steps: 3\n"


def test_two_live_runs_cannot_share_a_folder(finished):
    with (finished / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for outcome in attempt(finished, "--steps 9", ranks=2):
            assert "in use by a live run" in refusal(outcome)


def _train_with_small_files(out):
    if dist.get_rank() == 1:  # the kernel then refuses its writes, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    return command("train", *SMALL, "--out", out)


def test_a_failed_write_ends_every_rank_with_the_cause_and_loses_nothing(finished, reference):
    shutil.rmtree(finished / NEWEST)
    before = snapshot(finished / "checkpoints")
    for outcome in run_ranks(2, _train_with_small_files, finished):
        assert "cannot write" in refusal(outcome) and "too large" in refusal(outcome)
    assert snapshot(finished / "checkpoints") == before
    assert_same_run(train(finished), reference)


def _train_until_one_rank_is_signalled(out, options):
    def signal_once_training():
        while not (out / "metrics.jsonl").exists() or not (out / "metrics.jsonl").stat().st_size:
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGTERM)

    if dist.get_rank() == 1:
        threading.Thread(target=signal_once_training, daemon=True).start()
    return command("train", *SMALL, "--out", out, *options.split())


def test_sigterm_to_one_rank_saves_and_stops_all(tmp_path):
    run, options = tmp_path / "run", "--steps 30 --checkpoint.every 100 --eval.every 100"
    outcomes = run_ranks(2, _train_until_one_rank_is_signalled, run, options)
    step = column(run, "step")[-1]
    assert step < 30
    for outcome in outcomes:
        assert outcome[0] == 143 and f"stopped at step {step};" in refusal(outcome)
    assert (run / f"checkpoints/step-{step:08d}").is_dir()
    assert_same_run(train(run, options, 2), train(tmp_path / "unbroken", options, 2))


@pytest.mark.parametrize("engine", ["ddp", "deepspeed --zero_stage 2"])
def test_a_run_that_diverges_counts_its_skipped_steps_and_stops(engine, tmp_path, request):
    if "deepspeed" in engine:
        request.getfixturevalue("deepspeed")
    options = "--steps 200 --optimizer.lr 1e30 --checkpoint.every 100 --eval.every 100"
    options += f" --model.depth 1 --engine {engine}"
    assert "gradient has been non-finite" in refusal(*attempt(tmp_path, options))
    assert column(tmp_path, "skipped_steps")[-1] >= 50
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
