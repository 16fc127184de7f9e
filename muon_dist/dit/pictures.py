"""Grids as meshes and as pictures."""

from pathlib import Path

import numpy as np
import trimesh
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage
from skimage.measure import marching_cubes
from torch import Tensor

from muon_dist.dit.data.cache import replacing
from muon_dist.dit.data.meshes import SUFFIXES
from muon_dist.dit.data.raster import camera, visible_faces
from muon_dist.dit.errors import InputError

TILE, HEADER, GAP = 160, 34, 24  # pixels
PAPER, INK, BACKDROP = (255, 255, 255), (70, 76, 88), (34, 38, 46)
TRUTH, SAMPLE = (150, 178, 214), (246, 166, 92)


def to_mesh(grid: Tensor, detail: int = 0) -> trimesh.Trimesh | None:
    """The closed surface in the cube [-1, 1]³, Y up, normals outward, or None if there is none.

    A grid with fewer than `detail` cells a side is first interpolated to about as many.
    """
    values = np.nan_to_num(grid.detach().float().cpu().numpy(), nan=1, posinf=1, neginf=-1)
    if (zoom := detail // len(values)) > 1:
        values = ndimage.zoom(values, zoom, order=2, mode="nearest", grid_mode=True)
    if not (values < 0).any():
        return None
    values = np.where(values == 0, 1e-6, values)  # a vertex on a cell's centre pinches the surface
    padded = np.pad(values, 1, constant_values=abs(values).max())
    vertices, faces, _, _ = marching_cubes(padded, 0)
    return trimesh.Trimesh((vertices - 0.5) * 2 / len(values) - 1, faces, process=False)


def export_mesh(grid: Tensor, path: Path | str) -> bool:
    """Write the shape in the format that the suffix names. False, and no file, if it is empty."""
    path = Path(path)
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a mesh's name must end in one of {', '.join(SUFFIXES)}")
    if (mesh := to_mesh(grid, detail=32)) is None:
        return False
    options = {"include_normals": True} if path.suffix.lower() == ".glb" else {}
    with replacing(path) as file:
        mesh.export(file, path.suffix.lower()[1:], **options)
    return True


def sheet(images: Tensor, truth: Tensor, samples: Tensor) -> Image.Image:
    """Input, truth and sample side by side for each example, in up to three columns."""
    rows = [
        [_input(image), _shaded(to_mesh(true, 64), TRUTH), _shaded(to_mesh(sample, 64), SAMPLE)]
        for image, true, sample in zip(images, truth, samples, strict=True)
    ]
    return _arrange(rows, ("input", "truth", "sample"), columns=min(3, (len(rows) + 3) // 4))


def preview(image: Tensor, grid: Tensor) -> Image.Image:
    """The picture as the model saw it, and its shape from four sides."""
    mesh, turns = to_mesh(grid, 64), (0, 90, 180, 270)
    row = [_input(image), *(_shaded(mesh, SAMPLE, turn) for turn in turns)]
    return _arrange([row], ("input", *(f"{turn}°" for turn in turns)), columns=1)


def _input(image: Tensor) -> Image.Image:
    pixels = image.detach().float().cpu().numpy().transpose(1, 2, 0)
    rgb = 255 * pixels[..., :-1] + (1 - pixels[..., -1:]) * BACKDROP
    picture = Image.fromarray(rgb.clip(0, 255).astype(np.uint8))
    picture = picture.resize((TILE - 32, TILE - 32), Image.Resampling.BICUBIC)
    return ImageOps.expand(ImageOps.expand(picture, 8, BACKDROP), 8, PAPER)


def _shaded(mesh: trimesh.Trimesh | None, colour: tuple[int, ...], turn: int = 0) -> Image.Image:
    """From the middle of the quadrant that inputs are seen from, at one scale for all shapes."""
    if mesh is None:
        return Image.new("RGB", (TILE, TILE), PAPER)
    axes = camera(40 + turn, 24)
    vertices, faces = np.array(mesh.vertices) @ axes.T, np.array(mesh.faces)
    normals = trimesh.util.unitize(np.array(mesh.vertex_normals)[faces].sum(1)) @ axes.T
    key, fill = (normals @ (-0.45, 0.65, 0.61)).clip(0), (normals @ (0.8, 0, 0.6)).clip(0)
    light = (0.36 + 0.62 * key + 0.14 * fill) * (0.95 + 0.1 * vertices[faces[:, 0], 2])
    colours = np.vstack([light[:, None] * colour + 25 * key[:, None] ** 16, PAPER])
    seen = visible_faces(vertices, faces, 2 * TILE, reach=1.45)
    return Image.fromarray(colours.clip(0, 255).astype(np.uint8)[seen]).reduce(2)


def _arrange(rows: list[list[Image.Image]], titles: tuple[str, ...], columns: int) -> Image.Image:
    width, height = len(titles) * TILE + GAP, -(-len(rows) // columns) * TILE
    page = Image.new("RGB", (columns * width + GAP, HEADER + height + GAP // 2), PAPER)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(17)
    for number, row in enumerate(rows):
        line, column = divmod(number, columns)
        for place, (title, tile) in enumerate(zip(titles, row, strict=True)):
            x = GAP + column * width + place * TILE
            page.paste(tile, (x, HEADER + line * TILE))
            if line == 0:
                draw.text((x + (TILE - font.getlength(title)) / 2, 10), title, INK, font)
    return page
