"""Muon in Lightning.

torchrun --nproc-per-node 2 examples/with_lightning.py
"""

import os

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from toy import Toy, counting

from muon_dist import Muon
from muon_dist.integrations import require_muon


class Counter(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.toy = Toy()

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.toy(tokens)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Muon:
        # trainer.model is this module inside the strategy's wrapper, which FSDP1 makes necessary.
        return Muon(self.trainer.model, lr=0.02, max_grad_norm=1.0)

    def on_train_start(self) -> None:
        require_muon(self.optimizers())  # a DeepSpeed config may name an optimizer of its own


torch.manual_seed(0)
trainer = L.Trainer(
    accelerator="cuda" if torch.cuda.is_available() else "cpu",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Counter(), DataLoader(list(counting(160)), batch_size=8))
trainer.print(f"final loss {trainer.callback_metrics['loss']:.3f}")
