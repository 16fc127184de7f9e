import signal
from pathlib import Path

import pytest
import torch
import trimesh

from muon_dist.dit.data import DataConfig, Prepared, open_source, prepare
from muon_dist.dit.data.preparation import isolated_map
from muon_dist.dit.errors import InputError

SMALL = {"resolution": 16, "image_size": 16, "views": 4}


@pytest.fixture
def meshes(tmp_path, parts):
    folder = tmp_path / "mébel [old]"
    (folder / "deep" / "椅子").mkdir(parents=True)
    trimesh.util.concatenate(parts).export(folder / "deep" / "椅子" / "A.STL")
    parts[0].export(folder / "b.obj")
    parts[1].export(folder / "b.glb")
    (folder / "._b.obj").write_bytes(b"\0\5\26\7")
    (folder / "deep" / "loop").symlink_to(folder)
    return folder


def everything(path):
    source = open_source(DataConfig(path=str(path)))
    batches = [source.batch(split, range(8)) for split in source.splits]
    return torch.cat([torch.cat([b.tokens.flatten(), b.images.flatten()]) for b in batches])


def test_bad_meshes_are_skipped_and_the_rest_are_reproducible(meshes, tmp_path, capsys):
    assert prepare(meshes, tmp_path / "one", workers=1, **SMALL) == Prepared(3, 0)
    (meshes / "[red]cut.glb").write_bytes((meshes / "b.glb").read_bytes()[:99])
    (meshes / "empty.ply").touch()
    assert prepare(meshes, tmp_path / "two", workers=2, **SMALL) == Prepared(3, 2)
    report = capsys.readouterr().err
    assert f"{meshes / '[red]cut.glb'}: not a readable mesh" in report
    assert "empty.ply: the file is empty" in report
    assert torch.equal(everything(tmp_path / "one"), everything(tmp_path / "two"))


def test_a_dead_worker_loses_only_its_own_file():
    jobs = [signal.SIGCHLD, signal.SIGKILL, signal.SIGURG, signal.SIGALRM, signal.SIGWINCH]
    results = dict(isolated_map(signal.raise_signal, jobs, workers=2))
    assert len(results) == 5
    assert {job for job in jobs if results[job]} == {signal.SIGKILL, signal.SIGALRM}


def test_nothing_in_the_output_folder_is_lost(meshes, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "shapes.bin").write_text("somebody else's shapes, which are no archive")
    with pytest.raises(InputError, match="not from `prepare`"):
        prepare(meshes, out, **SMALL)
    (out / "shapes.bin").rename(out / "notes.txt")
    prepare(meshes, out, **SMALL)
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert len(before) == 2

    with pytest.raises(InputError, match="was prepared from"):
        prepare(meshes / "deep", out, **SMALL)
    for path in [meshes / "b.obj", meshes / "b.glb", *meshes.glob("deep/椅子/*")]:
        path.write_text("junk")
    with pytest.raises(InputError, match="none of the meshes"):
        prepare(meshes, out, **SMALL)
    assert before == {path: path.read_bytes() for path in out.iterdir()}


def test_a_run_keeps_its_data_when_it_is_prepared_again(meshes, tmp_path):
    prepare(meshes, tmp_path, **SMALL)
    source = open_source(DataConfig(path=str(tmp_path)))
    before = source.batch("train", range(8))
    prepare(meshes, tmp_path, **SMALL | {"resolution": 20})
    assert torch.equal(before.tokens, source.batch("train", range(8)).tokens)
    assert open_source(DataConfig(path=str(tmp_path))).spec.channels == 125


def test_damaged_and_future_files_are_refused(meshes, tmp_path):
    prepare(meshes, tmp_path, **SMALL)
    whole = (tmp_path / "shapes.bin").read_bytes()
    future = whole.replace(b'"version": 1', b'"version": 2')
    for data in (b"", whole[:-9], whole[9:], future):
        (tmp_path / "shapes.bin").write_bytes(data)
        with pytest.raises(InputError, match="has format 2" if data is future else "damaged"):
            everything(tmp_path)


def test_mistakes_name_their_fix(meshes, tmp_path):
    with pytest.raises(InputError, match="run `muon-dist prepare`"):
        everything(meshes)
    with pytest.raises(InputError, match="multiple of 4"):
        prepare(meshes, tmp_path, resolution=30)
    with pytest.raises(InputError, match="cannot write"):
        prepare(meshes, meshes / "b.obj")
    with pytest.raises(InputError, match="holds no meshes"):
        prepare(Path(__file__).parent, tmp_path)
