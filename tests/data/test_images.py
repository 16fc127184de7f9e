import numpy as np
import pytest
import torch
from PIL import Image

from muon_dist.dit.data import DataConfig, images, open_source, read_picture
from muon_dist.dit.data.images import read_image
from muon_dist.dit.errors import InputError


def on(background, picture, size=(330, 210), place=(190, 35)):
    canvas = Image.new("RGB", size, background) if isinstance(background, str) else background
    canvas.paste(picture, place, picture)
    return canvas


def lit_wall():
    light = np.linspace(205, 250, 330)[:, None] + np.random.default_rng(0).normal(
        0, 2, (210, 330, 3)
    )
    light[20:22, 20:22] = 0  # dust
    return Image.fromarray(light.clip(0, 255).astype(np.uint8))


def sideways(picture):
    exif = Image.Exif()
    exif[0x0112] = 6
    return on("white", picture).rotate(90, expand=True), "a.JPG", {"exif": exif}


def deep(picture):
    return Image.fromarray(np.asarray(on("white", picture).convert("L"), np.uint16) * 257)


SAVES = {
    "white": lambda p: (on("white", p), "a.png", {}),
    "black": lambda p: (on("black", p), "a.bmp", {}),
    "opaque alpha": lambda p: (on("white", p).convert("RGBA"), "a.png", {}),
    "uneven light": lambda p: (on(lit_wall(), p), "a.jpg", {}),
    "grey": lambda p: (on("white", p).convert("L"), "a.png", {}),
    "grey alpha": lambda p: (p.convert("LA"), "a.png", {}),
    "palette": lambda p: (p.quantize(8), "a.png", {}),
    "16-bit": lambda p: (deep(p), "a.png", {}),
    "cmyk": lambda p: (on("white", p).convert("CMYK"), "a.jpg", {}),
    "exif": sideways,
    "at the edge": lambda p: (on("white", p, place=(-10, 59)), "a.png", {}),
    "large": lambda p: (on("white", p).resize((1650, 1050), Image.Resampling.NEAREST), "a.png", {}),
    "dim": lambda p: (on("white", p).point(lambda value: value // 2), "a.png", {}),
}


@pytest.mark.parametrize("name", SAVES)
def test_any_way_of_saving_gives_the_same_frame(name, cutout, tmp_path):
    cutout.save(tmp_path / "clean.png")
    picture, file, options = SAVES[name](cutout)
    picture.save(tmp_path / file, **options)
    clean, saved = (read_image(tmp_path / n, 32, 2) / 255 for n in ("clean.png", file))
    assert clean[1, 27, 24] == clean[1, 4, 8] == 1 and clean[1, 4, 24] == 0
    assert abs(clean - saved).mean() < 0.012


def test_a_training_view_reads_back_as_itself(tmp_path):
    source = open_source(DataConfig(objects=8))
    for view in source.images([(item, 0) for item in range(8)]):
        picture = Image.fromarray((255 * view).round().byte().permute(1, 2, 0).numpy())
        picture = Image.merge("La", picture.split()).convert("LA").resize((320, 320))
        picture.putalpha(picture.getchannel("A").point(lambda alpha: 255 * (alpha > 127)))
        on("white", picture, (700, 500), (300, 60)).save(tmp_path / "a.png")
        image, condition = read_picture(tmp_path / "a.png", source.spec)
        assert torch.equal(image, condition) and (image[0] - view).abs().mean() < 0.04


def test_bad_pictures_name_their_cause(cutout, tmp_path, monkeypatch):
    Image.new("RGB", (40, 40), "white").save(tmp_path / "blank.png")
    Image.new("RGBA", (40, 40)).save(tmp_path / "clear.png")
    Image.new("1", (1001, 1000)).save(tmp_path / "huge.png")
    clutter = np.random.default_rng(0).integers(0, 255, (9, 9, 3), np.uint8)
    on(Image.fromarray(clutter).resize((330, 210)), cutout).save(tmp_path / "busy.png")
    cutout.save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:150])
    monkeypatch.setattr(images, "MAX_PIXELS", 10**6)
    causes = dict.fromkeys(["blank", "clear", "busy"], "no object") | {"huge": "larger than"}
    for name in (*causes, "cut", "missing"):
        with pytest.raises(InputError, match=f"{name}.png: {causes.get(name, 'not a readable')}"):
            read_image(tmp_path / f"{name}.png", 32, 2)
