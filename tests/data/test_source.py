import numpy as np
import pytest
import torch
from scipy import ndimage

from muon_dist.dit.data import DataConfig, open_source, sample_coords
from muon_dist.dit.data.source import split_objects
from muon_dist.dit.errors import InputError


@pytest.fixture(scope="module")
def source():
    return open_source(DataConfig(objects=96))


def named_splits(count):
    names = [f"chair {i}.obj" for i in range(count)]
    return {split: {names[i] for i in items} for split, items in split_objects(names).items()}


def test_adding_objects_moves_none():
    before, after = named_splits(200), named_splits(2000)
    assert all(before[split] < after[split] for split in before)
    assert 90 < len(after["test"]) < 160 and 90 < len(after["validation"]) < 160


@pytest.mark.parametrize("count", range(1, 20))
def test_few_objects_fill_every_split(count):
    splits = named_splits(count)
    assert all(splits.values()) and len(set.union(*splits.values())) == count
    assert sum(map(len, splits.values())) == max(count, 3)
    assert count == 1 or not splits["train"] & splits["test"]


def test_any_rank_gets_the_same_example(source):
    whole = source.batch("train", range(70, 100), seed=3)
    part = open_source(DataConfig(objects=96)).batch("train", range(71, 100, 3), seed=3)
    assert torch.equal(whole.tokens[1::3], part.tokens)
    assert torch.equal(whole.condition[1::3], part.condition)
    assert not torch.equal(whole.tokens, source.batch("train", range(70, 100), seed=4).tokens)


def test_epochs_meet_every_view_once(source):
    size = source.size("train")
    pairs = source.pairs("train", range(2 * size))
    assert sorted(pairs) == [(item, v) for item in sorted(source.splits["train"]) for v in (0, 1)]
    assert [item for item, _ in pairs[:size]] != [item for item, _ in pairs[size:]]


def test_tokens_lie_at_their_coordinates(source):
    batch = source.batch("test", range(3))
    assert batch.tokens.shape == (3, 64, 64) and batch.images.shape == (3, 2, 32, 32)
    assert batch.mask is None and torch.equal(batch.coords[:1], sample_coords(source.spec))
    grid = source.decode(batch.tokens, batch.coords)[0]
    for token, (x, y, z) in zip(batch.tokens[0], 4 * batch.coords[0], strict=True):
        assert torch.equal(token, grid[x : x + 4, y : y + 4, z : z + 4].flatten())


def test_generated_shapes_are_single_solids(source):
    grids = source.decode(*source.tokens([(item, 0) for item in range(96)])).numpy()
    assert [ndimage.label(grid < 0)[1] for grid in grids] == [1] * 96
    assert len(np.unique(grids, axis=0)) > 90


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objects": 0}, "data.objects is 0"),
        ({"patch": 5}, "does not divide"),
        ({"path": "no such place"}, "no such folder"),
        ({"decoder": "math:nothing"}, "cannot import the decoder"),
        ({"decoder": "math"}, "no function"),
    ],
)
def test_bad_settings_name_their_cause(settings, message):
    with pytest.raises(InputError, match=message):
        open_source(DataConfig(**settings))
