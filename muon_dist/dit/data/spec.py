"""What the user asks of the data, and what the data asks of the model."""

from dataclasses import dataclass

from muon_dist.dit.errors import InputError


def check_range(name: str, value: int, low: int, high: int, step: int = 1) -> None:
    if value not in range(low, high + 1, step):
        multiple = f" and a multiple of {step}" if step > 1 else ""
        raise InputError(f"{name} is {value}, and must be from {low} to {high}{multiple}")


@dataclass(frozen=True)
class DataConfig:
    """Where the examples come from.

    Args:
        path: A folder written by `prepare`, or a folder of .npz latents with their images.
            Without one, shapes are generated.
        objects: How many shapes to generate.
        patch: Side of the cube of cells that makes one token. By default distance grids are cut
            into 4 × 4 × 4 tokens, and each cell of a latent is a token.
        image_size: Side in pixels to which the images of latents are brought.
        encoder: A frozen DINOv2, by name or folder. Without one, the model sees the pixels.
        decoder: `package.module:function`, which turns one latent into a signed-distance grid.
        cache: Folder for encoder features and framed images. By default, ~/.cache/muon_dist.
    """

    path: str | None = None
    objects: int = 2000
    patch: int | None = None
    image_size: int = 64
    encoder: str | None = None
    decoder: str | None = None
    cache: str | None = None

    def __post_init__(self) -> None:
        check_range("data.objects", self.objects, 1, 1_000_000)
        check_range("data.image_size", self.image_size, 16, 1024)
        if self.patch is not None:
            check_range("data.patch", self.patch, 1, 128)


@dataclass(frozen=True)
class Spec:
    """The sizes that a model is built for. Plain values, so that a run can store them as JSON."""

    kind: str  # "grid" (signed distances), "dense" or "sparse" (latents)
    channels: int  # of one token
    side: int  # token coordinates lie in [0, side); all but sparse data have side³ tokens
    patch: int
    image_size: int
    image_channels: int  # 2 (grey, coverage) or 4 (colour, coverage)
    feature_dim: int | None = None  # width of the frozen encoder's tokens; None means pixels
