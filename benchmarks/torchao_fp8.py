"""A GPU's FP8 units: our linear layers against torchao's, both eager."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

from benchmarks.rounds import Rows, spread, turn_about
from fpharness import wrap

_RECIPES = {"fp8": "tensorwise", "fp8-rowwise": "rowwise"}


def _passes(mode: str, theirs: bool, size: int, device: torch.device) -> Iterator[int]:
    model = nn.Sequential(nn.Linear(size, 4 * size), nn.Linear(4 * size, size)).to(device)
    inputs = torch.randn(2 * size, size, device=device, dtype=torch.bfloat16, requires_grad=True)
    if theirs:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(_RECIPES[mode]))
    else:
        wrap(model, mode, fp32_outputs=False)
    while True:
        with torch.autocast(device.type, torch.bfloat16, enabled=theirs):
            outputs = model(inputs)
        yield bool(torch.autograd.grad(outputs, (inputs, *model.parameters()), outputs)[0][0, 0])  # and wait for it


def fp8(device: torch.device, rounds: int, size: int = 4096) -> Rows:
    """Both passes of a feed-forward block of width 4,096 in FP8, against amp-bf16 and torchao, on a CUDA device"""
    if device.type != "cuda":
        return [["There is no CUDA device"]]
    passes = partial(_passes, size=size, device=device)
    loops = {mode: passes(mode, False) for mode in ("amp-bf16", *_RECIPES)}
    loops |= {f"torchao {name}": passes(mode, True) for mode, name in _RECIPES.items() if find_spec("torchao")}
    results = turn_about(loops, rounds)
    return [
        ["", "Against amp-bf16"],
        *([name, spread(own.against(results["amp-bf16"]))] for name, own in results.items()),
    ]
