import contextlib
import io
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from examples.toy import VOCABULARY
from tests.integrations import common

pytest.importorskip("lightning")
LLAMA = common.transformers.LlamaForCausalLM  # loaded before the ranks are forked

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "ddp": ["with_torch.py"],
    "fsdp2": ["with_torch.py", "--fsdp"],
    "deepspeed": ["with_deepspeed.py", str(ROOT / "configs/deepspeed/zero3.json")],
    "trainer": ["with_hf_trainer.py"],
    "accelerate": ["with_accelerate.py"],
    "lightning": ["with_lightning.py"],
}


def run_as_torchrun_would(folder, script, *arguments):
    """Rank 0 also plays torchrun's agent, which hosts the store on a free port."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if dist.get_rank() == 0 else None
    port = torch.tensor(store.port if store else 0)
    dist.all_reduce(port)
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port.item()), OMP_NUM_THREADS="1")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RUN_ID="0", GROUP_RANK="0")
    os.chdir(folder)
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv = [script, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return output.getvalue()


def assert_learned(output):
    [loss] = re.findall(r"final loss (\S+)", output)  # once: the ranks formed one job
    assert float(loss) < math.log(VOCABULARY) / 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="a forked rank cannot use CUDA")
@pytest.mark.parametrize("name", COMMANDS)
def test_example_on_two_ranks(name, tmp_path):
    assert_learned("".join(common.on_ranks(2, run_as_torchrun_would, tmp_path, *COMMANDS[name])))


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_example_under_torchrun(name, tmp_path):
    script, *arguments = COMMANDS[name]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, ROOT / "examples" / script, *arguments]
    on_cpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(command, cwd=tmp_path, env=on_cpu, text=True, timeout=600)
    assert_learned(output)
