"""Trains a small byte-level language model for at most one epoch: `language_model.py gpt|llama TEXT UPDATES`.

The GPT has learned positions, LayerNorm and GELU, and its learning rate falls linearly over the last fifth. The Llama
has rotary positions, RMSNorm and SwiGLU, and a cosine schedule.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fpharness

WIDTH, HEADS, LAYERS, CONTEXT, BATCH, WARMUP, HELD_OUT = 64, 4, 2, 64, 16, 30, 1024


def apply_rotary(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * 10000 ** -(torch.arange(half) / half)
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, llama: bool) -> None:
        super().__init__()
        self.llama, norm, inner = llama, nn.RMSNorm if llama else nn.LayerNorm, (3 if llama else 4) * WIDTH
        self.attention_norm, self.mlp_norm = norm(WIDTH), norm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, not llama), nn.Linear(WIDTH, WIDTH, not llama)
        self.up, self.down = nn.Linear(WIDTH, inner * (1 + llama), not llama), nn.Linear(inner, WIDTH, not llama)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.llama:
            q, k = apply_rotary(q), apply_rotary(k)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        hidden = self.up(self.mlp_norm(x))
        if self.llama:
            gate, value = hidden.chunk(2, -1)
            return x + self.down(F.silu(gate) * value)
        return x + self.down(F.gelu(hidden))


class LanguageModel(nn.Module):
    def __init__(self, llama: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = None if llama else nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block(llama) for _ in range(LAYERS)))
        self.norm, self.head = (nn.RMSNorm if llama else nn.LayerNorm)(WIDTH), nn.Linear(WIDTH, 256, not llama)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) if self.positions is None else self.embedding(ids) + self.positions
        return self.head(self.norm(self.blocks(x)))


def main(family: str, text: Path, updates: int, afterwards: Callable[[Any], None] | None = None) -> None:
    """Train the model. Then pass ``afterwards`` a ``run.advise`` with its loss function and batches already bound."""

    def schedule(done: int) -> float:
        cosine = 0.05 + 0.475 * (1 + math.cos(math.pi * done / updates))
        return min((done + 1) / WARMUP, cosine if family == "llama" else min(1, 5 * (1 - done / updates)))

    rows = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out, train = rows[:HELD_OUT].long(), rows[HELD_OUT:]
    with fpharness.Run() as run:
        model = LanguageModel(family == "llama")
        wrapper = run.wrap(model, grad_clip=1.0)
        optimizer = fpharness.Adam(
            model.parameters(), 0.003 if family == "llama" else 0.002, weight_decay=0.01, decoupled_weight_decay=True
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)

        def losses(batch: Tensor) -> Tensor:
            return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten(), reduction="none")

        for indices in torch.randperm(len(train)).split(BATCH)[:updates]:
            wrapper.step(losses(train[indices].long()).mean(), optimizer, scheduler)
        run.validate(lambda batch: losses(batch).view(len(batch), -1).mean(1), held_out.split(64))
        if afterwards:
            afterwards(partial(run.advise, losses, train[: 8 * BATCH].long().split(BATCH)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
