import numpy as np
import pytest
import trimesh
from PIL import Image, ImageDraw


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def parts():
    """Three boxes with no symmetry, so that any wrong turn or mirror shows."""
    boxes = [((1.03, 2, 0.53), (0, 0, 0)), ((1.5, 0.31, 0.71), (0.52, 0.9, 0.21))]
    boxes.append(((0.33, 0.41, 1.3), (-0.3, -0.72, 0.61)))
    return [trimesh.creation.box(size).apply_translation(place) for size, place in boxes]


@pytest.fixture
def cutout():
    """An L in two tones, on nothing."""
    picture = Image.new("RGBA", (120, 160))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((10, 10, 45, 150), fill=(150, 90, 60, 255))
    draw.rectangle((46, 110, 110, 150), fill=(190, 150, 110, 255))
    return picture


@pytest.fixture
def dense_folder(tmp_path, cutout):
    folder = tmp_path / "dense"
    folder.mkdir()
    for i in range(6):
        np.savez(folder / f"{i}.npz", z=np.arange(128).reshape(2, 4, 4, 4) + 1000.0 * i)
        cutout.rotate(15 * i, expand=True).save(folder / f"{i}.png")
    return folder
