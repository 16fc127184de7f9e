import numpy as np
import pytest
import torch
import trimesh

from muon_dist.dit.data import DataConfig, open_source
from muon_dist.dit.data.grids import cell_centres
from muon_dist.dit.errors import InputError
from muon_dist.dit.metrics import baselines, mean_shape, nearest_shapes, score
from muon_dist.dit.pictures import export_mesh, preview, sheet

EMPTY = torch.ones(1, 32, 32, 32)


def ball(radius, centre=(0, 0, 0)):
    points = torch.tensor(np.stack(np.meshgrid(*[cell_centres(32)] * 3, indexing="ij"), -1))
    return ((points - torch.tensor(centre)).norm(dim=-1) - radius)[None].float()


def test_scores_of_concentric_balls():
    assert score(ball(0.6), ball(0.6)) == {"iou": 1, "chamfer": 0, "fscore": 1}
    expected = {"iou": (0.6 / 0.8) ** 3, "chamfer": 0.1, "fscore": 0}
    assert score(ball(0.6), ball(0.8)) == pytest.approx(expected, rel=0.03)
    assert score(ball(0.6), ball(0.62))["fscore"] == 1


def test_scores_of_nothing():
    assert score(EMPTY, EMPTY) == {"iou": 1, "chamfer": 0, "fscore": 1}
    for pair in [(EMPTY, ball(0.5)), (ball(0.5), EMPTY), (EMPTY * torch.nan, ball(0.5))]:
        assert score(*pair) == {"iou": 0, "chamfer": 3**0.5, "fscore": 0}


def test_baselines_match_brute_force_on_the_training_split():
    source = open_source(DataConfig(objects=160))
    train, test = (
        source.batch("train", range(2 * source.size("train"))),
        source.batch("test", range(8)),
    )
    shapes, truth = (source.decode(b.tokens, b.coords) for b in (train, test))
    nearest = (test.images[:, None] - train.images).square().sum((2, 3, 4)).argmin(1)
    assert torch.equal(nearest_shapes(source, test.images), shapes[nearest])

    filled, mean = (shapes < 0).float().mean(0), mean_shape(source) < 0
    assert filled[mean].min() > filled[~mean].max()
    assert mean.sum().item() == pytest.approx(filled.sum().item(), rel=0.05)
    scores = baselines(source, test.images, truth)
    assert 0.1 < scores["mean_shape"]["iou"] < scores["nearest_image"]["iou"] < 1


@pytest.mark.parametrize("suffix", ["glb", "OBJ", "ply", "stl", "off"])
def test_exported_mesh_is_closed_upright_and_outward(suffix, tmp_path):
    path = tmp_path / "new" / f"shape.{suffix}"
    assert export_mesh(ball(0.5, (0.1, 0.3, -0.2))[0], path)
    mesh = trimesh.load(path, force="mesh")
    assert mesh.is_watertight and mesh.volume == pytest.approx(4 / 3 * np.pi / 8, rel=0.02)
    np.testing.assert_allclose(mesh.center_mass, (0.1, 0.3, -0.2), atol=0.005)


def test_export_of_full_and_empty_grids(tmp_path):
    assert export_mesh(-EMPTY[0], tmp_path / "full.glb")
    assert trimesh.load(tmp_path / "full.glb", force="mesh").volume == pytest.approx(8, rel=0.01)
    assert not export_mesh(EMPTY[0], tmp_path / "empty.glb")
    assert not (tmp_path / "empty.glb").exists()
    with pytest.raises(InputError, match="must end in"):
        export_mesh(EMPTY[0], tmp_path / "shape.fbx")


def test_pictures_show_each_shape_upright_in_its_place():
    high, image = ball(0.3, (0, 0.6, 0)), torch.rand(1, 2, 32, 32)
    page = np.asarray(sheet(image, high, ball(0.3, (0, -0.6, 0))), int)
    warmth = page[..., 0] - page[..., 2]
    truth, sample = np.argwhere(warmth < -30).mean(0), np.argwhere(warmth > 60).mean(0)
    assert (truth + 40 < sample).all()
    assert preview(image[0], high[0]) != preview(image[0], EMPTY[0])
