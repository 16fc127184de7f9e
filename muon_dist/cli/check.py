"""`muon-dist check`: is the update right on this cluster's devices and links, and how fast?"""

import argparse
import logging
import os
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from muon_dist.cli import COMMANDS
from muon_dist.dit.errors import InputError
from muon_dist.selftest.checks import checks

WORDS = {True: "pass", False: "FAIL", None: "skip"}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="muon-dist check", description=COMMANDS["check"])
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one collective")
    timeout = timedelta(seconds=parser.parse_args(argv).timeout)
    device, backend, owned = torch.device("cpu"), "gloo", not dist.is_initialized()
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        if device.index >= (gpus := torch.cuda.device_count()):
            raise InputError(f"local rank {device.index} has no GPU: this machine shows {gpus}")
        torch.cuda.set_device(device)
    if owned and "RANK" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    elif owned:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")  # DeepSpeed reads these
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def say(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    say(f"{dist.get_world_size()} rank(s) on {device.type}, {backend}, torch {torch.__version__}\n")
    warnings.simplefilter("ignore")  # the engines' own would bury the table
    logging.getLogger("DeepSpeed").disabled = True
    failures = 0
    for name, check in checks(device):
        try:
            finding = check()
        except Exception as error:
            finding = False, f"{type(error).__name__}: {error}".splitlines()[0]
        findings: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(findings, finding)
        failed = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(findings) if ok is False]
        passed, detail = (False, failed[0]) if failed else finding
        failures += bool(failed)
        say(f"{name:20}{WORDS[passed]:6}{detail}")
    say(f"\n{failures} failed." if failures else "\nAll passed.")
    if owned:
        dist.destroy_process_group()
    return int(failures > 0)
