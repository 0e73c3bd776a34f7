"""Times our FP8 linear layers against torchao's on a GPU's tensor cores. Neither is compiled."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

from benchmarks.rounds import Rows, median_and_range, time_in_this_process
from fpharness import wrap

_RECIPES = {"fp8": "tensorwise", "fp8-rowwise": "rowwise"}


def _passes(mode: str, use_torchao: bool, size: int, device: torch.device) -> Iterator[int]:
    model = nn.Sequential(nn.Linear(size, 4 * size), nn.Linear(4 * size, size)).to(device)
    inputs = torch.randn(2 * size, size, device=device, dtype=torch.bfloat16, requires_grad=True)
    if use_torchao:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(_RECIPES[mode]))
    else:
        wrap(model, mode, fp32_outputs=False)
    while True:
        with torch.autocast(device.type, torch.bfloat16, enabled=use_torchao):
            outputs = model(inputs)
        yield bool(torch.autograd.grad(outputs, (inputs, *model.parameters()), outputs)[0][0, 0])  # bool() syncs


def fp8(device: torch.device, rounds: int, size: int = 4096) -> Rows:
    """Time an MLP of width 4,096, forward and backward, in FP8 against amp-bf16 and torchao. This needs CUDA."""
    if device.type != "cuda":
        return [["There is no CUDA device"]]
    passes = partial(_passes, size=size, device=device)
    loops = {mode: passes(mode, False) for mode in ("amp-bf16", *_RECIPES)}
    loops |= {f"torchao {name}": passes(mode, True) for mode, name in _RECIPES.items() if find_spec("torchao")}
    results = time_in_this_process(loops, rounds)
    return [
        ["", "Against amp-bf16"],
        *([name, median_and_range(result.speedup_over(results["amp-bf16"]))] for name, result in results.items()),
    ]
