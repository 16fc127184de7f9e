import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from muon_dist.kernels import fallback, symmetric, symmetric_twin
from muon_dist.kernels.symmetric_tiles import TABLE
from muon_dist.kernels.symmetric_twin import Epilogue
from muon_dist.polar import orthogonalize
from tests.polar.reference import error, randn


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("convolve", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "k", "tall"), [(5, 9, True), (200, 300, False), (257, 200, True)])
def test_the_twin_matches_the_formula(n, k, tall, dtype, convolve, monkeypatch):
    monkeypatch.setattr(symmetric_twin, "_CONVOLVE", convolve)
    monkeypatch.setattr(symmetric_twin, "CONVOLVE_FROM", 200)
    x = (randn(2, k, n).mT if tall else randn(2, n, k)).to(dtype)
    noise = randn(2, 2, n, n).to(dtype)
    terms = (noise + noise.mT).contiguous()
    weights = torch.tensor([2, -3], dtype=torch.promote_types(dtype, torch.float32))
    out, dense = torch.full((2, n, n), torch.nan, dtype=dtype), torch.empty_like(x)
    symmetric_twin.symmetric_product(x, x.mT, out, Epilogue(0.5, 7, terms, weights))()
    symmetric_twin.dense_product(terms[0], x, dense, 0.25)()

    x, terms, tolerance = x.double(), terms.double(), 4 * torch.finfo(dtype).eps
    assert error(out, 0.5 * x @ x.mT + 2 * terms[0] - 3 * terms[1] + 7 * torch.eye(n)) < tolerance
    assert error(dense, 0.25 * terms[0] @ x) < tolerance


def test_orthogonalizing_on_a_cpu_does_not_import_triton():
    code = "import sys, torch, muon_dist.polar as p; p.orthogonalize(torch.eye(2))"
    assert python("-c", f"{code}; print('triton' in sys.modules)").strip() == "False"


def test_the_kernel_matches_its_twin_in_the_interpreter():
    pytest.importorskip("triton")
    python("-m", "tests.polar.kernel_checks", TRITON_INTERPRET="1")


@pytest.mark.gpu
def test_the_kernel_matches_its_twin_on_a_gpu():
    from tests.polar import kernel_checks

    kernel_checks.check_against_twin("cuda", kernel_checks.CASES + kernel_checks.LARGE)
    kernel_checks.check_end_to_end("cuda")


def compile_kernel(major, pointer, tiles, constants):
    """Compile as a launch would: aligned sizes, and each unit stride or size as a constant."""
    triton = pytest.importorskip("triton")
    from triton.backends import compiler

    from muon_dist.kernels.symmetric_triton import kernel

    constants = constants | {"SIDE": tiles.side, "DEPTH": tiles.depth}
    types = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    types |= dict.fromkeys(("left", "right", "out", "terms"), pointer)
    types |= {"weights": "*fp32", "alpha": "fp32", "shift": "fp32"}
    aligned = [i for i, kind in enumerate(types.values()) if kind not in ("constexpr", "fp32")]
    if hasattr(compiler, "AttrsDescriptor"):  # Triton 3.2
        types = {name: kind for name, kind in types.items() if kind != "constexpr"}
        properties = {"tt.divisibility": aligned, "tt.equal_to": []}
        hints = compiler.AttrsDescriptor.from_dict(
            {"arg_properties": properties, "cls": "AttrsDescriptor"}
        )
    else:
        hints = {(i,): [["tt.divisibility", 16]] for i in aligned}
    return triton.compile(
        triton.compiler.ASTSource(kernel, types, constants, hints),
        target=compiler.GPUTarget("cuda", 10 * major, 32),
        options={"num_warps": tiles.warps, "num_stages": tiles.stages},
    )


WIDE = {"left_k": 1, "right_k": 1, "TERMS": 4}
TALL = {"left_row": 1, "right_col": 1, "TERMS": 0}
SCALAR = WIDE | TALL | {"n": 1, "k": 1}
VARIANTS = [
    (major, size, tiles, constants)
    for major in (8, 9)
    for size in (2, 4)
    for _, tiles in TABLE.get((major, size), TABLE[8, size])
    for constants in ([WIDE, TALL] if tiles.side > 64 else [WIDE])
]


@pytest.mark.parametrize(("major", "size", "tiles", "constants"), VARIANTS, ids=str)
def test_the_kernel_compiles_without_spills(major, size, tiles, constants, tmp_path):
    compiled = compile_kernel(major, f"*fp{8 * size}", tiles, constants)
    ptx = compiled.asm["ptx"]
    if size == 2:
        assert ("wgmma" if major == 9 else "mma.sync") in ptx
        assert "cp.async" in ptx  # the loads are pipelined
    else:
        assert "tf32" not in ptx
    assert compiled.metadata.shared <= 99 * 1024  # the least that a chip since Ampere has

    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(compiled.asm["cubin"])
    tool = Path(sys.modules["triton"].__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.check_output([tool, "-res-usage", cubin], text=True)
    assert re.search(r"STACK:0 .*LOCAL:0", usage), usage


def test_the_kernel_compiles_for_sizes_of_one():
    assert compile_kernel(9, "*bf16", TABLE[9, 2][0][1], SCALAR).asm["cubin"]


def missing(*arguments):
    raise ImportError("no compiler")


def without_mirror(left, right, out, epilogue):
    twin = symmetric_twin.symmetric_product(left, right, out, epilogue)
    return lambda: (twin(), out.tril_())


@pytest.mark.parametrize(
    ("kernel", "reason"), [(missing, "no compiler"), (without_mirror, "differs from its twin")]
)
def test_a_bad_kernel_gives_way_to_the_twin(kernel, reason, monkeypatch, caplog):
    x = randn(3, 20, 30)
    wanted = orthogonalize(x)
    monkeypatch.setattr(fallback, "_verdicts", {})
    monkeypatch.setattr(symmetric, "KERNEL_DEVICE", "cpu")
    monkeypatch.setattr(symmetric, "_kernel", kernel)
    for _ in range(2):
        assert torch.equal(orthogonalize(x), wanted)
    assert all(reason in verdict for verdict in fallback.verdicts().values())
    assert caplog.text.count(reason) == len(fallback.verdicts()) > 0


def test_running_out_of_memory_is_no_verdict(monkeypatch):
    def probe():
        raise torch.OutOfMemoryError

    monkeypatch.setattr(fallback, "_verdicts", {})
    with pytest.raises(torch.OutOfMemoryError):
        fallback.trusted("kernel", probe)
    assert fallback.trusted("kernel", lambda: None)
    assert fallback.verdicts() == {"kernel": None}
