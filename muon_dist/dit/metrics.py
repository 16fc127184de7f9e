"""How close shapes are to the truth, and how close they get with no model at all."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from muon_dist.dit.data import Source

THRESHOLD = 1 / 32  # of the cube's side: how near a point must be to count for the F-score
DIAGONAL = 3**0.5  # the Chamfer distance between something and nothing
MEAN_EXAMPLES, CHUNK = 2048, 64


def score(grids: Tensor, truth: Tensor) -> dict[str, float]:
    """Mean IoU, Chamfer distance and F-score of (B, R, R, R) grids that are negative inside."""
    pairs = zip(grids.float().cpu().numpy(), truth.float().cpu().numpy(), strict=True)
    means = np.mean([_compare(*pair) for pair in pairs], axis=0)
    return dict(zip(("iou", "chamfer", "fscore"), means.tolist(), strict=True))


def _compare(grid: np.ndarray, truth: np.ndarray) -> tuple[float, float, float]:
    ours, theirs = _surface(grid), _surface(truth)
    if not len(ours) or not len(theirs):
        return (1, 0, 1) if len(ours) == len(theirs) else (0, DIAGONAL, 0)
    iou = ((grid < 0) & (truth < 0)).sum() / ((grid < 0) | (truth < 0)).sum()
    there, back = KDTree(theirs).query(ours)[0], KDTree(ours).query(theirs)[0]
    precision, recall = (there <= THRESHOLD).mean(), (back <= THRESHOLD).mean()
    fscore = 2 * precision * recall / max(precision + recall, 1e-12)
    return iou, (there.mean() + back.mean()) / 2, fscore


def _surface(grid: np.ndarray) -> np.ndarray:
    """(P, 3) points, in units of the cube's side, where the grid crosses zero between cells."""
    padded, points = np.pad(np.nan_to_num(grid.astype(float), nan=1), 1, constant_values=1), []
    for axis in range(3):
        after = np.roll(padded, -1, axis)
        crossing = (padded < 0) != (after < 0)
        cells = np.argwhere(crossing).astype(float)
        cells[:, axis] += padded[crossing] / (padded[crossing] - after[crossing])
        points.append(cells)
    return np.concatenate(points) / len(grid)


def baselines(source: Source, images: Tensor, truth: Tensor) -> dict[str, dict[str, float]]:
    """The scores to beat on held-out `images`, whose shapes are `truth`."""
    return {
        "mean_shape": score(mean_shape(source).expand_as(truth), truth),
        "nearest_image": score(nearest_shapes(source, images), truth),
    }


def mean_shape(source: Source) -> Tensor:
    """The cells that training shapes fill most often, as many of them as a shape has on average.

    Cells that are filled more than half the time would be a weaker rival: often there are none.
    """
    views = source.store.views(source.splits["train"][0])
    count, total = min(MEAN_EXAMPLES, source.size("train") * views), torch.zeros(())
    for start in range(0, count, CHUNK):
        indices = range(start, min(start + CHUNK, count))
        total = total + (_shapes(source, source.pairs("train", indices)) < 0).sum(0)
    volume = max(1, round(total.sum().item() / count))
    level = total.flatten().topk(volume).values[-1] - 0.5
    return (level - total) / count


def nearest_shapes(source: Source, images: Tensor) -> Tensor:
    """For each image, the shape of the training view that is nearest to it, pixel by pixel."""
    queries = images.cpu().flatten(1)
    best, winners = torch.full((len(queries),), torch.inf), torch.zeros(len(queries), 2).long()
    for pairs in _training_views(source):
        distance, place = torch.cdist(queries, source.images(pairs).flatten(1)).min(1)
        winners = torch.where((distance < best)[:, None], torch.tensor(pairs)[place], winners)
        best = torch.minimum(best, distance)
    return _shapes(source, [(item, view) for item, view in winners.tolist()])


def _training_views(source: Source) -> Iterator[list[tuple[int, int]]]:
    pairs = ((item, v) for item in source.splits["train"] for v in range(source.store.views(item)))
    while chunk := list(islice(pairs, CHUNK)):
        yield chunk


def _shapes(source: Source, pairs: list[tuple[int, int]]) -> Tensor:
    return source.decode(*source.tokens(pairs))
