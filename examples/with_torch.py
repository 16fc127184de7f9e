"""Muon under DDP or FSDP2, with no trainer.

torchrun --nproc-per-node 2 examples/with_torch.py [--fsdp]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from toy import Toy, counting

from muon_dist import Muon

parser = argparse.ArgumentParser()
parser.add_argument("--fsdp", action="store_true", help="shard with FSDP2 in place of DDP")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")

torch.manual_seed(0)
toy = Toy().to(device)
model: nn.Module = toy
if args.fsdp:
    for unit in (*toy.blocks, toy):
        fully_shard(unit)
else:
    model = DistributedDataParallel(toy)

optimizer = Muon(model, lr=0.02, max_grad_norm=1.0)  # after sharding, as with any optimizer

for tokens in counting(80, seed=dist.get_rank()).to(device).split(8):
    loss = model(tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

if dist.get_rank() == 0:
    print(optimizer.summary())
    print(f"final loss {loss.item():.3f}")
dist.destroy_process_group()
