"""Muon under DeepSpeed, with no trainer.

torchrun --nproc-per-node 2 examples/with_deepspeed.py configs/deepspeed/zero2.json
"""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from toy import Toy, counting

from muon_dist import Muon

parser = argparse.ArgumentParser()
parser.add_argument("config", help="a DeepSpeed config, such as those in configs/deepspeed")
args = parser.parse_args()

torch.manual_seed(0)
model = Toy()
optimizer = Muon(model, lr=0.02)  # the config's "gradient_clipping" does the clipping
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=args.config)

batch_size = engine.train_micro_batch_size_per_gpu()
for tokens in counting(10 * batch_size, seed=dist.get_rank()).split(batch_size):
    loss = engine(tokens.to(engine.device))
    engine.backward(loss)
    engine.step()

if dist.get_rank() == 0:
    print(f"final loss {loss.item():.3f}")
dist.destroy_process_group()
