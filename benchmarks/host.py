"""Measures the CPU overhead of an update on a GPU, which limits the speed of small models.

The models are so tiny that their kernels take next to no time.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from benchmarks.rounds import Rows, median_and_range, time_in_this_process
from benchmarks.training import baseline_updates, our_updates, wmt_workload
from fpharness import wrap

_TINY = {"model.hidden_size": 16, "tokenizer.vocab_size": 64}
_MODELS = {"GNMT": {}, "Transformer": {"model.arch": "transformer", "model.layers": 6, "model.heads": 2}}
_EMPTY_HOOKS = "stock, with empty hooks"  # the least that a wrapper can cost if it sees each call and each gradient


class _EmptyMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def own_loop(mode: str, device: torch.device) -> Iterator[int]:
    model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(6))).to(device)
    optimizer, inputs = torch.optim.Adam(model.parameters(), fused=True), torch.randn(2, 8, 16, device=device)
    scaler = torch.amp.GradScaler(device.type, 64)
    wrapper = None if mode.startswith("stock") else wrap(model, mode, grad_clip=1, loss_scale=64)
    while wrapper is not None:
        yield wrapper.step(model(inputs).square().mean(), optimizer).applied
    for param in model.parameters() if mode == _EMPTY_HOOKS else ():
        param.register_hook(lambda _: None)
        param.register_post_accumulate_grad_hook(lambda _: None)
    while True:
        with torch.autocast(device.type, torch.float16), _EmptyMode() if mode == _EMPTY_HOOKS else nullcontext():
            loss = model(inputs).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield bool(loss)


def trainers(name: str, device: torch.device) -> dict[str, Iterator[int]]:
    workload = wmt_workload(device, _TINY | _MODELS[name], longest=6)
    workload = replace(workload, updates_per_round=1, sentences=2)
    return {
        "stock": baseline_updates(workload, torch.float16),
        "fp16": our_updates(workload, {"precision.mode": "fp16"}),
    }


def host(device: torch.device, rounds: int) -> Rows:
    """Time an update at a hidden size of 16, against stock AMP with fused Adam. This needs a CUDA device."""
    if device.type != "cuda":
        return [["There is no CUDA device"]]
    modes = ("stock", _EMPTY_HOOKS, "amp", "fp16")
    groups = {"Six encoder layers, in a user's loop": {mode: own_loop(mode, device) for mode in modes}}
    groups |= {f"Our {name}, in the trainer": trainers(name, device) for name in _MODELS}
    rows = [["", "", "Time, against stock"]]
    for name, loops in groups.items():
        baseline = (results := time_in_this_process(loops, rounds)).pop("stock")
        rows += [[name, mode, median_and_range(baseline.speedup_over(result))] for mode, result in results.items()]
    return rows
