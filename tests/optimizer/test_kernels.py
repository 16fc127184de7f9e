"""The elementwise kernels without a GPU: in Triton's interpreter, and through its compiler."""

import importlib.util

import pytest
import torch

from muon_dist.kernels.elementwise_choice import compare_with_twin
from tests.optimizer.common import CPU, assert_right_everywhere, reference, trained
from tests.optimizer.layouts import start
from tests.ranks import run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")


def interpreted():
    from muon_dist import bucket
    from muon_dist.kernels import elementwise_triton

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for wire in (torch.float32, torch.bfloat16):
            compare_with_twin(dtype, wire, CPU)
    twin = bucket.passes_for

    def kernels_where_possible(lanes, operands, buffer):
        dense = all(operands.weights[lane.tensor].is_contiguous() for lane in lanes)
        return (elementwise_triton.Passes if dense else twin)(lanes, operands, buffer)

    bucket.passes_for = kernels_where_possible
    return [trained(start(layout, max_grad_norm=1.0)) for layout in ("fsdp1", "tp", "ddp")]


def test_interpreted_kernels_match_their_twin_and_the_reference(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # read at import, so the ranks are not forked
    for by_rank in zip(*run_ranks(2, interpreted, fork=False), strict=True):
        assert_right_everywhere(by_rank, reference(max_grad_norm=1.0))


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("name", ["pack_kernel", "unpack_kernel"])
def test_kernels_compile_to_vector_loads(name, arch):
    def compiled():
        import triton
        import triton.language as tl
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        from muon_dist.kernels import elementwise_triton as kernels

        kernel = getattr(kernels, name)
        constants = {"TYPE": tl.bfloat16, "BLOCK": kernels.BLOCK, "ALIGNED": True}
        types = ["*i64"] * 3 + ["*bf16", "*fp32", "*fp32"] + ["fp32"] * 4
        signature = dict(zip(kernel.arg_names, types, strict=False))
        signature |= dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, signature, constants, {(3,): [["tt.divisibility", 16]]})
        target = GPUTarget("cuda", arch, 32)
        return triton.compile(source, target, {"num_warps": kernels.WARPS}).asm["ptx"]

    if torch.__version__ < "2.7":
        pytest.skip("this Triton describes signatures in another way")
    (ptx,) = run_ranks(1, compiled)
    stores = [line for line in ptx.splitlines() if "st.global" in line]
    assert stores
    assert all(".v4." in line for line in stores)
