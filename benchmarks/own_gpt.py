"""Times a user's own GPT in our modes, against the fastest way to train it in stock PyTorch."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.rounds import Contender, Rows, against_fastest, time_in_processes
from examples import gpt
from fpharness import wrap
from fpharness.kernels.backends.hardware import has_half_hardware

MODES = ("fp32", "bf16", "fp8", "mxfp8", "nvfp4")


class Shape(NamedTuple):
    width: int
    layers: int
    tokens: int  # in a batch
    classes: int
    turns: int  # in a round


SHAPES = {"Width 128": Shape(128, 2, 512, 256, 20), "Width 384": Shape(384, 4, 2048, 8192, 1)}


def _setup(shape: Shape, device: torch.device) -> tuple[Any, torch.optim.Optimizer, Iterator[Tensor]]:
    """Return the example's GPT at this size, with a fused AdamW and endless batches."""
    gpt.WIDTH, gpt.LAYERS = shape.width, shape.layers
    model = gpt.GPT()
    model.characters, model.head = nn.Embedding(shape.classes, shape.width), nn.Linear(shape.width, shape.classes)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True)
    return model, optimizer, cycle(torch.randint(shape.classes, (8, shape.tokens // 64, 65), device=device))


def _loss(model: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def stock_updates(shape: Shape, device: torch.device, autocast: bool, compiled: bool) -> Iterator[int]:
    model, optimizer, batches = _setup(shape, device)
    loss_of = torch.compile(_loss, disable=not compiled)  # this fuses the loss too
    for ids in batches:
        with torch.autocast(device.type, torch.bfloat16, autocast):
            loss = loss_of(model, ids)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        yield shape.tokens


def our_updates(shape: Shape, device: torch.device, mode: str, compiled: bool = False) -> Iterator[int]:
    model, optimizer, batches = _setup(shape, device)
    wrapper = wrap(model, mode, grad_clip=1, layers=None if mode in ("fp32", "bf16") else {"head": "amp-bf16"})
    loss_of = torch.compile(_loss, disable=not compiled)
    for ids in batches:
        yield shape.tokens * wrapper.step(loss_of(model, ids), optimizer).applied


def own_gpt(device: torch.device, rounds: int) -> Rows:
    """Train a GPT in a user's own loop. The 8-bit and 4-bit modes keep the output layer in amp-bf16."""
    rows = [["", "", "Tokens/s", "Against the fastest stock"]]
    autocasts = (False, True) if has_half_hardware(device.type, torch.bfloat16) else (False,)  # else it is far slower
    for name, shape in SHAPES.items():
        loops: dict[str, Contender] = {
            f"stock {'autocast' if autocast else 'fp32'}{', compiled' * compiled}": partial(
                stock_updates, shape, device, autocast, compiled
            )
            for autocast in autocasts
            for compiled in (False, True)
        }
        loops |= {mode: partial(our_updates, shape, device, mode) for mode in MODES}
        loops["bf16, compiled"] = partial(our_updates, shape, device, "bf16", compiled=True)
        rows += [[name, *row] for row in against_fastest(time_in_processes(loops, device, rounds, shape.turns, 2))]
    return rows
