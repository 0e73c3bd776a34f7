"""Trains a character-level GPT. Only the lines that use `run` or `wrapper` are needed for fpharness.

python examples/gpt.py --advise advised.toml
fpharness compare --precision fp32,bf16,fp8,mxfp4,advised.toml -- python examples/gpt.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics  # Python's reference manual: 500 KB of English that every Python has

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fpharness

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 2, 64, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.characters(ids) + self.positions.weight[: ids.shape[1]])))


def passages(text: bytes) -> tuple[Tensor, Tensor]:
    """Cut the text into passages, and return the training and the held-out ones. Every twentieth is held out."""
    rows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out = torch.arange(len(rows)) % 20 == 0
    return rows[~held_out], rows[held_out][:512]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a character GPT.")
    parser.add_argument("--text", type=Path, help="by default, Python's reference manual")
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--target", help="a GPU, such as h100")
    parser.add_argument("--advise", metavar="FILE", help="save a plan with a precision for each layer")
    args = parser.parse_args()
    train, held_out = passages(
        args.text.read_bytes() if args.text else " ".join(" ".join(topics.values()).split()).encode()
    )

    with fpharness.Run(precision=args.precision, target=args.target) as run:
        model = GPT()
        wrapper = run.wrap(model, grad_clip=1.0)
        # This is the same as torch's AdamW, but it also supports bf16-lean and 8-bit or 4-bit moments.
        optimizer = fpharness.Adam(model.parameters(), lr=args.lr, weight_decay=0.01, decoupled_weight_decay=True)

        def losses(batch: Tensor) -> Tensor:
            """Return the mean cross-entropy of each passage."""
            return -model(batch[:, :-1]).log_softmax(2).gather(2, batch[:, 1:, None]).mean((1, 2))

        for _ in range(args.updates):
            wrapper.step(losses(train[torch.randint(len(train), (BATCH,))]).mean(), optimizer)
        print(f"Held-out loss {run.validate(losses, held_out.split(64)):.4f}, in {run.folder}")
        if args.advise:
            advice = run.advise(losses, train[torch.randperm(len(train))].split(BATCH))
            advice.save(args.advise)
            print(advice)


if __name__ == "__main__":
    main()
