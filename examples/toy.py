"""What the examples train: a small language model that learns to count."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY, LENGTH, WIDTH = 32, 8, 32


def counting(sequences: int, seed: int = 0) -> Tensor:
    """Rows such as 5, 6, 7, ..., of shape (sequences, LENGTH)."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(VOCABULARY, (sequences, 1), generator=generator)
    return (starts + torch.arange(LENGTH)) % VOCABULARY


class Toy(nn.Module):
    """Muon finds the blocks' matrices itself, and leaves the table, head and norms to AdamW."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, 4 * WIDTH),
                nn.GELU(),
                nn.Linear(4 * WIDTH, WIDTH),
            )
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each next token."""
        x = self.table(tokens[:, :-1])
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(self.head(x).float().mT, tokens[:, 1:])
