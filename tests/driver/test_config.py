"""Settings as people save and type them."""

import subprocess
import sys

import pytest

from muon_dist.cli.arguments import load_config, new_parser
from muon_dist.dit.config import Config
from tests.driver.runs import ROOT, SMALL, command, refusal

CLEAN = "steps: 7\noptimizer:\n  lr: 0.0001\n"


def load(*argv):
    return load_config([str(argument) for argument in argv], new_parser("train"))[0]


def test_the_built_in_run_is_the_tiny_config():
    assert load() == load(ROOT / "configs/tiny.yaml") == Config()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_each_shipped_config_has_its_own_folder(path):
    assert load(path).out == f"runs/{path.stem}"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "# réglages\n---\nsteps: 7\noptimizer.lr: 1E-4\nmodel:\n",
    ],
)
def test_files_as_they_are_really_saved(text, tmp_path):
    path = tmp_path / "é config.YML"
    path.write_bytes(text.encode())
    assert load(path) == load("--steps", 7, "--optimizer.lr", "0.0001")


def test_the_command_line_wins_wherever_it_stands(tmp_path):
    (tmp_path / "a.yaml").write_text(CLEAN)
    config = load("--steps", 9, tmp_path / "a.yaml", "--data=2024", "--out", "007")
    assert (config.steps, config.optimizer.lr) == (9, 1e-4)
    assert (config.data.path, config.out) == ("2024", "007")


def test_a_runs_resolved_config_repeats_it(reference):
    assert load(reference / "config.yaml") == load(*SMALL, "--out", reference)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"optimizer:\n  lrr: 0.1\n", "lrr"),
        (b"stpes: 3\n", "stpes"),
        (b"steps: many\n", "steps"),
        (b"steps: 0\n", "steps must be at least 1"),
        (b"steps: 3\nsteps: 4\n", "line 2 sets steps"),
        (b"engine: fsdp\n", "fsdp2"),
        (b"optimizer: {lr: .nan}\n", "optimizer.lr must be finite"),
        (b"model: {heads: 5}\n", "must divide"),
        (b"model:\n\twidth: 3\n", "line 2"),
        (b"# nothing yet\n", "key: value"),
        (b"checkpoint:\n  every:\n", "checkpoint.every"),
        (b"- steps\n", "key: value"),
        (b"steps: !!python/object/apply:os.getpid []\n", "python/object"),
        (b"data: shapes\n", "data is a section"),
        (b"out: caf\xe9\n", "invalid"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(content, cause, tmp_path):
    path = tmp_path / "bad.yaml"
    if content:
        path.write_bytes(content)
    line = refusal(command("train", path, "--out", tmp_path))
    assert str(path) in line and cause in line.replace(str(path), "")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("trian", "choose from train"),
        ("train --step 3", "--step"),
        ("train --zero_stage 4", "zero_stage must be from 0 to 3"),
        ("train --flow.guidance 3", "condition_dropout"),
        ("sample run", "image"),
    ],
)
def test_a_bad_command_line(argv, cause):
    assert cause in refusal(command(*argv.split()))


def test_a_missing_extra_is_one_line():
    code = "import sys; sys.modules['jsonargparse'] = None; import muon_dist.cli as c; "
    code += "sys.exit(c.main(['train']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert "pip install 'muon-dist[train]'" in refusal((done.returncode, done.stderr))
