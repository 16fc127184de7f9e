"""Pictures of one object, brought to the one framing that the model ever sees."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from muon_dist.dit.errors import InputError

MAX_PIXELS = 150_000_000
WORKING_SIZE = 1024  # a larger picture is shrunk to this before the object is looked for
MARGIN = 1.06  # the frame's side over the object's longer side
MAX_NOISE = 16  # of 255: a background that strays further from a smooth one is not plain
GREY = 150  # the mean brightness of an object in a grey frame


def frame(picture: Image.Image, size: int, channels: int) -> np.ndarray:
    """Centre what a picture's alpha covers in (channels, size, size) uint8, coverage last.

    Two channels are grey and coverage, with the brightness evened out, since meshes are rendered
    without their materials and a dark chair must look like a light one. Four keep the colour.
    """
    picture = picture.convert("LA" if channels == 2 else "RGBA")
    left, top, right, bottom = picture.getchannel("A").getbbox() or (0, 0, *picture.size)
    side = MARGIN * max(right - left, bottom - top)
    x, y, pad = (left + right - side) / 2, (top + bottom - side) / 2, int(side) + 2
    x0, y0 = int(np.floor(x)), int(np.floor(y))
    picture = picture.crop((x0, y0, x0 + pad, y0 + pad)).convert("La" if channels == 2 else "RGBa")
    box = (x - x0, y - y0, x - x0 + side, y - y0 + side)
    pixels = np.array(picture.resize((size, size), Image.Resampling.HAMMING, box))
    pixels = pixels.transpose(2, 0, 1).copy()
    if channels == 2:
        grey = pixels[0] + pixels[1] / 255  # so that a black object, too, has a brightness
        gain = GREY / 255 * pixels[1].sum() / max(grey.sum(), 1e-9)
        pixels[0] = np.minimum(grey * gain, pixels[1]).round()
    return pixels


def read_image(path: Path | str, size: int, channels: int) -> np.ndarray:
    """An ordinary picture of an object, transparent or on a plain background, framed."""
    pixels = np.array(_open(path))
    alpha = pixels[..., 3]
    alpha[alpha < alpha.max() // 16] = 0  # the haze that cut-out tools leave
    if (alpha == 0).mean() < 0.01:
        pixels[..., 3] = 255 * _foreground(pixels[..., :3].astype(np.float32))
    if not pixels[..., 3].any():
        raise InputError(f"{path}: no object stands out: use a plain or transparent background")
    return frame(Image.fromarray(pixels), size, channels)


def _open(path: Path | str) -> Image.Image:
    """Upright 8-bit RGBA, of at most the working size."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit
            with Image.open(path) as file:
                if file.width * file.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not scale them
            deep = np.nan_to_num(np.asarray(picture, np.float32)).clip(0)
            picture = Image.fromarray((deep * (255 / (deep.max() or 1))).round().astype(np.uint8))
        picture = picture.convert("RGBA")
    except Image.DecompressionBombError:
        raise InputError(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{path}: not a readable image ({error})") from error
    picture.thumbnail((WORKING_SIZE, WORKING_SIZE), Image.Resampling.HAMMING)
    return picture


def _foreground(rgb: np.ndarray) -> np.ndarray:
    """(H, W) bool: what differs from the background, if that is plain but for noise and light."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in rgb.shape[:2]), indexing="ij")
    basis = np.dstack([np.ones_like(x), x, y, x * y, x * x + y * y])
    border = np.maximum(abs(x), abs(y)) > 0.96
    difference = abs(rgb - np.median(rgb[border], axis=0)).max(2)
    for _ in range(2):  # fit to the border, less the places where the object touches it
        plain = border & (difference <= 4 + 3 * np.median(difference[border]))
        background = basis @ np.linalg.lstsq(basis[plain], rgb[plain], rcond=1e-3)[0]
        difference = abs(rgb - background).max(2)
    noise = np.median(difference[border])
    if noise > MAX_NOISE:
        return np.zeros_like(border)
    differs = difference > max(12, 4 * noise)
    # Blur and JPEG ringing leave a faint halo of up to a block round a strong edge. Closing gives
    # back the seam that this cuts between a dark part and a pale one.
    strong = differs & (difference > 0.25 * ndimage.maximum_filter(difference, 11))
    labels, _ = ndimage.label(differs & ndimage.grey_closing(strong, 7), np.ones((3, 3)))
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    return (areas > 0.02 * areas.max())[labels]  # without dust and compression specks
