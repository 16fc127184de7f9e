"""Checks of the Triton kernel, on a GPU or, run as a module, in Triton's interpreter."""

import torch

from muon_dist.kernels import fallback, symmetric, symmetric_triton, symmetric_twin
from muon_dist.kernels.symmetric_tiles import Tiles
from muon_dist.kernels.symmetric_twin import Epilogue
from muon_dist.polar import orthogonalize
from tests.polar.reference import ARITHMETICS, error, randn

SMALL = Tiles(16, 16, 4, 2)
CASES = [  # n, k, tall, terms, tiles: one to five tiles a side, most of them ragged
    (1, 1, False, 0, None),
    (70, 100, True, 1, None),
    (48, 16, False, 4, SMALL),
    (50, 33, True, 0, SMALL),
    (65, 7, False, 2, SMALL),
]
LARGE = [(1536, 1536, False, 4, None), (1024, 4096, True, 0, None), (1000, 1001, False, 1, None)]


def check_against_twin(device, cases):
    for n, k, tall, count, tiles in cases:
        for dtype, out_dtype in (torch.float32,) * 2, (torch.float16,) * 2, ARITHMETICS[::-1]:
            x = (randn(2, k, n).mT if tall else randn(2, n, k)).to(device, dtype)
            noise = randn(count, 2, n, n).to(device, dtype)
            terms = ((noise + noise.mT).contiguous(), randn(count).to(device)) if count else ()
            epilogue = Epilogue(0.3, 2.0, *terms)
            got, wanted = torch.full((2, 2, n, n), torch.nan, dtype=out_dtype, device=device)
            symmetric_triton.symmetric_product(x, x.mT, got, epilogue, tiles)()
            symmetric_twin.symmetric_product(x, x.mT, wanted, epilogue)()
            tolerance = 1e-3 if out_dtype == torch.float16 else 1e-4
            assert error(got, wanted) < tolerance, (n, k, dtype)


def check_end_to_end(device):
    x = randn(2, 72, 20)
    for options in {}, {"steps": 2}, {"coefficients": (1.5, -0.5)}:
        wanted = orthogonalize(x.double(), dtype=torch.float64, **options)
        for dtype, tolerance in (torch.float32, 1e-4), (torch.float16, 0.05):
            assert error(orthogonalize(x.to(device), dtype=dtype, **options), wanted) < tolerance
    verdicts = [reason for name, reason in fallback.verdicts().items() if "symmetric" in name]
    assert verdicts and not any(verdicts), verdicts


if __name__ == "__main__":
    symmetric.KERNEL_DEVICE = "cpu"
    check_against_twin("cpu", CASES)
    check_end_to_end("cpu")
