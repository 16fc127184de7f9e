import os

import pytest
import torch
import torch.distributed as dist

torch.set_num_threads(1)  # tests fork ranks, and OpenMP's thread pool does not survive a fork
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # torch 2.6 would start a pool in every rank

if not hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 calls these, and torch 2.6 lacks them
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: torch.cpu.Event()


def averaging(collective):
    """gloo in torch 2.6 has no average, which FSDP2 asks for: it raises, or silently sums."""

    def run(*tensors, op=dist.ReduceOp.SUM, group=None, **options):
        if op != dist.ReduceOp.AVG:
            return collective(*tensors, op=op, group=group, **options)
        collective(*tensors, group=group, **options)
        (tensors[0] if tensors else options["output"]).div_(dist.get_world_size(group))

    return run


if torch.__version__ < "2.7":
    dist.all_reduce = averaging(dist.all_reduce)
    dist.reduce_scatter_tensor = averaging(dist.reduce_scatter_tensor)


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # nor does CUDA, so the GPU tests have a run to themselves
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device, or not run with -m gpu")
