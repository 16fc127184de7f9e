import numpy as np
import pytest
import torch

from muon_dist.dit.data import DataConfig, decode, open_source, read_picture, sample_coords
from muon_dist.dit.errors import InputError


def test_dense_latents_reach_the_decoder_as_stored(dense_folder):
    source = open_source(DataConfig(path=str(dense_folder), patch=2, image_size=16))
    assert (source.spec.kind, source.spec.channels, source.spec.side) == ("dense", 16, 2)
    tokens = source.tokens([(4, 0)])
    grid = decode(source.spec, *tokens, lambda z: z[1])
    assert np.array_equal(grid[0], np.load(dense_folder / "4.npz")["z"][1])
    assert not source.decodable
    with pytest.raises(InputError, match="set data\\.decoder"):
        source.decode(*tokens)
    with pytest.raises(InputError, match="decoder returned shape"):
        decode(source.spec, *tokens, lambda z: z)


def test_sparse_latents_in_the_trellis_layout(tmp_path, cutout, monkeypatch, caplog):
    (tmp_path / "latents").mkdir()
    for n in (3, 5, 9, 11):
        coords = np.arange(n, dtype=np.uint8)[:, None].repeat(3, 1)
        np.savez(tmp_path / "latents" / f"id{n}.npz", feats=-np.ones((n, 8), "f2"), coords=coords)
        (tmp_path / "renders" / f"id{n}").mkdir(parents=True)
        for view in range(2 if n < 11 else 0):
            cutout.save(tmp_path / "renders" / f"id{n}" / f"{view:03}.png")
    (tmp_path / "their_vae.py").write_text(
        "import torch\n"
        "def run(feats, coords):\n"
        "    return torch.ones(16, 16, 16).index_put(tuple(coords.T), feats[:, 0])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    source = open_source(DataConfig(path=str(tmp_path), decoder="their_vae:run"))
    assert "Left out 1 latents" in caplog.text
    assert (source.spec.kind, source.spec.side, source.store.views(0)) == ("sparse", 16, 2)
    tokens, coords, mask = source.tokens([(0, 0), (2, 1)])
    assert mask.sum(1).tolist() == [3, 9] and not tokens[~mask].any()
    assert (source.decode(tokens, coords, mask) < 0).sum((1, 2, 3)).tolist() == [3, 9]
    assert torch.equal(sample_coords(source.spec, tmp_path / "latents" / "id9.npz"), coords[1:])
    with pytest.raises(InputError, match="--coords"):
        sample_coords(source.spec)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"latent": np.ones(3)}, r"holds \['latent'\]"),
        ({"z": np.array([print])}, "allow_pickle"),
        ({"z": np.full((2, 4, 4, 4), np.nan)}, "not finite"),
        ({"z": np.ones((4, 4, 4, 2))}, r"not \(C, R, R, R\)"),
        ({"z": np.ones((3, 4, 4, 4))}, r"but .*0\.npz holds"),
        ({"feats": np.ones((2, 8)), "coords": np.ones((3, 3))}, "have shapes"),
        ({"feats": np.ones((2, 8)), "coords": np.full((2, 3), 0.5)}, "whole numbers"),
    ],
)
def test_a_bad_latent_is_named_at_the_start(arrays, message, dense_folder):
    config = DataConfig(path=str(dense_folder))
    open_source(config)  # the cached verdict must not outlive the change
    np.savez(dense_folder / "3.npz", **arrays)
    with pytest.raises(InputError, match=rf"3\.npz.*{message}"):
        open_source(config)


def test_encoder_features_are_cached_and_never_stale(dense_folder, tmp_path, cutout):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    folder = str(tmp_path / "dino")

    def reopen(seed):
        torch.manual_seed(seed)
        transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
        return open_source(DataConfig(path=str(dense_folder), encoder=folder))

    def condition(source):
        return source.batch("test", [0]).condition

    source = reopen(0)
    first, picture = condition(source), dense_folder / f"{source.splits['test'][0]}.png"
    assert first.shape == (1, 65, source.spec.feature_dim)
    assert torch.equal(first, read_picture(picture, source.spec, folder)[1])

    again = reopen(0)
    again.encoder.model = None  # so only the cache can answer
    assert torch.equal(first, condition(again))
    for path in (tmp_path / "cache").rglob("*.npy"):
        path.write_bytes(path.read_bytes()[:140])
    assert torch.equal(first, condition(source))

    assert not torch.allclose(first, condition(reopen(1)))
    cutout.rotate(180).save(picture)
    assert not torch.allclose(first, condition(source))
    with pytest.raises(InputError, match="cannot load the encoder"):
        open_source(DataConfig(objects=1, encoder=str(dense_folder)))
