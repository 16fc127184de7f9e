"""The driver's data: generated shapes, prepared meshes or cached latents, behind one `Source`."""

from muon_dist.dit.data.opening import open_source, read_picture, sample_coords
from muon_dist.dit.data.preparation import Prepared, prepare
from muon_dist.dit.data.source import Batch, Source, Split
from muon_dist.dit.data.spec import DataConfig, Spec
from muon_dist.dit.data.tokens import decode, load_decoder

__all__ = [
    "Batch",
    "DataConfig",
    "Prepared",
    "Source",
    "Spec",
    "Split",
    "decode",
    "load_decoder",
    "open_source",
    "prepare",
    "read_picture",
    "sample_coords",
]
