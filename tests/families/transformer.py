"""A tiny text encoder with two inputs and two outputs, and files of its inputs."""

import numpy as np
import torch
from torch import nn

WIDTH, HEADS, WORDS = 32, 4, 50


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * WIDTH, WIDTH))
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, hidden):
        projections = self.query, self.key, self.value
        q, k, v = (p(x).view(x.shape[0], -1, HEADS, WIDTH // HEADS).transpose(1, 2) for p in projections)
        weights = (q @ k.transpose(2, 3) / (WIDTH // HEADS) ** 0.5 + hidden).softmax(-1)
        x = self.first(x + self.mix((weights @ v).transpose(1, 2).flatten(2)))
        return self.second(x + self.feed(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.pool = nn.Linear(WIDTH, 8)

    def forward(self, ids, scale=None, mask=None):
        x = self.words(ids)
        hidden = (1 - mask[:, None, None, :].to(x.dtype)) * torch.finfo(x.dtype).min
        for block in self.blocks:
            x = block(x, hidden)
        return {"states": x, "pooled": self.pool(x[:, 0]).tanh(), "unused": None}


def build():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Encoder()


def write_texts(parent, lengths=(9, 14, 6, 9)):
    """The keys are not in the order of `forward`, and each text ends in padding."""
    folder = parent / "texts"
    folder.mkdir()
    random = np.random.default_rng(0)
    for index, length in enumerate(lengths):
        mask = (np.arange(length) < length - 2).astype(np.int64)[None]
        np.savez(folder / f"text{index}.npz", mask=mask, ids=random.integers(WORDS, size=(1, length)))
    return folder
