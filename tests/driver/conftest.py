import shutil

import pytest

from tests.driver.runs import train


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """An unbroken run in one process, with checkpoints at steps 3 and 6."""
    return train(tmp_path_factory.mktemp("reference"))


@pytest.fixture
def finished(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "finished")


@pytest.fixture(scope="session")
def deepspeed():
    """Imported before the ranks are forked, which saves each of them seconds."""
    return pytest.importorskip("deepspeed")
