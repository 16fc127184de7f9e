"""What the commands leave behind, on each kind of data."""

import json
import shutil

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from muon_dist.dit.compare import race
from tests.driver.runs import (
    assert_same_run,
    attempt,
    column,
    command,
    refusal,
    rows,
    snapshot,
    state,
    train,
)


@pytest.fixture
def photo(tmp_path):
    image = Image.new("RGB", (120, 90), "white")
    ImageDraw.Draw(image).ellipse((30, 15, 90, 75), "brown")
    image.save(tmp_path / "photo.jpg")
    return tmp_path / "photo.jpg"


@pytest.fixture(scope="module")
def on_meshes(tmp_path_factory):
    """A run on prepared boxes, whose data is then deleted."""
    root = tmp_path_factory.mktemp("boxes")
    (root / "meshes").mkdir()
    for index in range(6):
        trimesh.creation.box((1, 1 - index / 20, 0.9)).export(root / f"meshes/{index}.stl")
    sizes = ["--resolution", 16, "--image_size", 16, "--views", 2, "--workers", 1]
    assert command("prepare", root / "meshes", "--out", root / "data", *sizes)[0] == 0
    options = "--steps 30 --eval.every 15 --checkpoint.every 15 --eval.pictures 1"
    run = train(root / "run", f"--data {root / 'data'} {options}", 2)
    shutil.rmtree(root / "data")
    return run


def test_a_finished_run_holds_its_results(on_meshes):
    figures = {"step", "loss", "grad_norm", "lr", "tokens_per_s", "optimizer_ms", "data_ms"}
    assert all(figures | {"skipped_steps", "seconds"} <= set(row) for row in rows(on_meshes))
    first, last = column(on_meshes, "held_out_loss")
    assert last < first
    result = json.loads((on_meshes / "eval.json").read_text())
    assert result["iou"] > 0.5
    assert set(result["baselines"]) == {"wrong_image", "mean_shape", "nearest_image"}
    assert all({"iou", "chamfer", "fscore"} <= set(row) for row in result["baselines"].values())
    assert trimesh.load(on_meshes / "meshes/00-sample.glb", force="mesh").volume > 0
    for picture in ("samples.png", "pictures/step-00000015.png"):
        Image.open(on_meshes / picture).verify()
    saved = state(on_meshes)
    for name, weight in load_file(on_meshes / "model.safetensors").items():
        assert torch.equal(weight, saved[f"ema/{name}"])


def test_sample_needs_only_the_weights_or_a_checkpoint(on_meshes, photo, tmp_path):
    shutil.copytree(on_meshes / "checkpoints", tmp_path / "unfinished/checkpoints")
    meshes = []
    for index, run in enumerate([on_meshes, tmp_path / "unfinished"]):
        out = tmp_path / f"new/{index}.glb"
        assert command("sample", run, "--image", photo, "--out", out, "--guidance", 1.5)[0] == 0
        Image.open(out.with_suffix(".preview.png")).verify()
        meshes.append(trimesh.load(out, force="mesh"))
    assert meshes[0].volume == meshes[1].volume > 0


def test_sample_names_what_is_wrong(on_meshes, photo, tmp_path):
    def complaint(run, image=photo):
        return refusal(command("sample", run, "--image", image, "--out", tmp_path / "a.glb"))

    assert "no run's folder" in complaint(tmp_path)
    assert "absent.png" in complaint(on_meshes, tmp_path / "absent.png")
    cut = tmp_path / "model.safetensors"
    cut.write_bytes((on_meshes / "model.safetensors").read_bytes()[:-9])
    assert f"{cut} is damaged" in complaint(tmp_path)


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_latents_are_learnt_alike_on_any_ranks(kind, photo, tmp_path):
    random, data = np.random.default_rng(0), tmp_path / "latents"
    data.mkdir()
    for index in range(8):
        coords = random.integers(4, size=(5 + index, 3))
        dense = {"z": np.indices((4, 4, 4)) / 2 + random.normal(0, 0.1, (3, 4, 4, 4))}
        arrays = dense if kind == "dense" else {"feats": coords / 2, "coords": coords}
        np.savez(data / f"{index}.npz", **arrays)
        shutil.copy(photo, data / f"{index}.jpg")
    options = f"--data {data} --data.cache {tmp_path / 'cache'} --flow.target velocity"
    alone = train(tmp_path / "alone", options)
    assert_same_run(train(tmp_path / "two", f"{options} --engine fsdp2", 2), alone, 1e-4)
    first, last = column(alone, "held_out_loss")
    assert last < first
    assert "iou" not in json.loads((alone / "eval.json").read_text())
    assert "--decoder" in refusal(command("sample", alone, "--image", photo))


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--data /no/such/folder", "/no/such/folder"), ("--optimizer.muon [nope]", "'nope'")],
)
def test_a_run_that_cannot_start_leaves_its_folder_free(options, cause, tmp_path):
    assert cause in refusal(*attempt(tmp_path, options))
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_compare_picks_on_validation_reruns_new_seeds_and_resumes(tmp_path):
    options = "--compare.lrs [1e-6,1e-2] --compare.seeds 2 --compare.evaluations 2 --steps 4"
    root = train(tmp_path, options, name="compare") / "compare"
    result = json.loads((root / "compare.json").read_text())
    for name in ("muon", "adamw"):
        slow, fast = (trial["validation_loss"] for trial in result[name]["sweep"])
        assert fast < slow and result[name]["lr"] == 1e-2
        runs = result[name]["runs"]
        assert [(run["seed"], run["step"]) for run in runs] == [(1, [2, 4]), (2, [2, 4])]
        assert result[name]["final_loss"] == sum(run["held_out_loss"][-1] for run in runs) / 2
    assert result["muon_to_adamw_final_loss"]["loss"] == result["adamw"]["final_loss"]
    Image.open(root / "compare.png").verify()
    before = snapshot(root)
    train(tmp_path, options, name="compare")
    assert snapshot(root) == before  # timings included, so nothing was trained again


def test_the_race_is_to_the_first_point_at_adamws_final_loss():
    curve = {"step": [1, 2, 3], "seconds": [2, 4, 6], "held_out_loss": [9, 5, 3]}
    won = race({"curve": curve}, {"final_loss": 5, "seconds": 16})
    assert won == {"loss": 5, "step": 2, "seconds": 4, "time_share": 0.25}
    assert race({"curve": curve}, {"final_loss": 1, "seconds": 16})["time_share"] is None
