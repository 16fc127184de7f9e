import pytest
import torch

torch.set_num_threads(1)  # tests fork ranks, and OpenMP's thread pool does not survive a fork


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
