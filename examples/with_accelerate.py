"""Muon in an Accelerate loop.

torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from toy import Toy, counting

from muon_dist import Muon
from muon_dist.integrations import require_muon

accelerator = Accelerator(cpu=not torch.cuda.is_available())

torch.manual_seed(0)
model = Toy()
optimizer = Muon(model, lr=0.02)
loader = DataLoader(list(counting(160)), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
require_muon(optimizer)  # with DeepSpeed's offload, prepare() may have swapped in Adam

for tokens in loader:
    loss = model(tokens)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

accelerator.print(f"final loss {loss.item():.3f}")
accelerator.end_training()
