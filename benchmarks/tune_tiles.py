"""Time tile sizes of the symmetric kernel against cuBLAS, and print the table rows to commit.

Run on an idle GPU as `python benchmarks/tune_tiles.py`. The rows go into `TABLE` in
muon_dist/kernels/symmetric_tiles.py; nothing is ever chosen by timing at run time.
"""

import argparse
from functools import partial

import torch

from muon_dist.kernels import symmetric_twin
from muon_dist.kernels.fallback import require_agreement
from muon_dist.kernels.symmetric_tiles import Tiles
from muon_dist.kernels.symmetric_twin import Epilogue

CANDIDATES = {  # by bytes per element
    2: [
        Tiles(side, depth, warps, stages)
        for side, warps in [(64, 4), (128, 4), (128, 8)]
        for depth in (32, 64)
        for stages in (3, 4)
    ],
    4: [Tiles(side, depth, 8, 2) for side in (64, 128) for depth in (16, 32)],
}
Problem = tuple[torch.Tensor, torch.Tensor, torch.Tensor, Epilogue]


def problems(n: int, batch: int, dtype: torch.dtype, device: str) -> list[Problem]:
    """A wide Gram matrix, a tall one, and a squaring with its epilogue."""
    randn = partial(torch.randn, device=device, dtype=dtype)
    wide, tall, noise = randn(batch, n, 3 * n), randn(batch, 3 * n, n), randn(3, batch, n, n)
    terms, out = (noise + noise.mT).contiguous(), randn(batch, n, n)
    squaring = Epilogue(1 / n, 1.0, terms, torch.ones(3, device=device))
    return [
        (wide, wide.mT, out, Epilogue(1 / n)),
        (tall.mT, tall, out, Epilogue(1 / n)),
        (terms[2], terms[2].mT, out, squaring),
    ]


def kernel_ms(work: list[Problem], tiles: Tiles) -> float:
    """The kernel's time on all of `work`, or infinity where these tiles don't fit the chip."""
    from triton.runtime.errors import OutOfResources
    from triton.testing import do_bench

    from muon_dist.kernels.symmetric_triton import symmetric_product

    total = 0.0
    for left, right, out, epilogue in work:
        try:
            total += do_bench(symmetric_product(left, right, out, epilogue, tiles))
        except OutOfResources:
            return torch.inf
        wanted = torch.empty_like(out)
        symmetric_twin.symmetric_product(left, right, wanted, epilogue)()
        require_agreement(out, wanted, 4e-3)
    return total


def tune(sides: list[int], batch: int, dtype: torch.dtype) -> tuple[tuple[int, Tiles], ...]:
    from triton.testing import do_bench

    rows: list[tuple[int, Tiles]] = []
    for n in sorted(sides):
        work = problems(n, batch, dtype, "cuda")
        dense = sum(do_bench(partial(torch.bmm, a, b, out=out)) for a, b, out, _ in work)
        ms, tiles = min((kernel_ms(work, tiles), tiles) for tiles in CANDIDATES[dtype.itemsize])
        print(f"# {dtype}, n = {n}: {ms:.3f} ms, {dense / ms:.2f}× cuBLAS's speed, with {tiles}")
        if not rows or rows[-1][1] != tiles:
            rows.append((n if rows else 0, tiles))
    return tuple(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[256, 512, 1024, 1536, 3072])
    parser.add_argument("--batch", type=int, default=8)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no CUDA GPU here, so no tile size was timed.")
        return
    print(f"# {torch.cuda.get_device_name()}, torch {torch.__version__}")
    for dtype in torch.float16, torch.float32:
        key = torch.cuda.get_device_capability()[0], dtype.itemsize
        print(f"{key}: {tune(arguments.sides, arguments.batch, dtype)},")


if __name__ == "__main__":
    main()
