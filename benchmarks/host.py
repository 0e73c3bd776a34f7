"""What an update costs the host, at so tiny a width that arithmetic costs nothing. It bounds small models on a GPU.

The contenders share a process, so a simulated CUDA device can run this.
"""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn

from benchmarks.rounds import Rows, spread
from benchmarks.training import ours, stock, wmt_workload
from fpharness import wrap

_WARM_UP, _UPDATES = 12, 10
_TINY = {"model.hidden_size": 16, "tokenizer.vocab_size": 64}
_MODELS = {"GNMT": {}, "Transformer": {"model.arch": "transformer", "model.layers": 6, "model.heads": 2}}


def own_loop(mode: str, device: torch.device) -> Iterator[int]:
    model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(6))).to(device)
    optimizer, inputs = torch.optim.Adam(model.parameters(), fused=True), torch.randn(2, 8, 16, device=device)
    scaler = torch.amp.GradScaler(device.type, 64)
    wrapper = None if mode == "stock" else wrap(model, mode, grad_clip=1, loss_scale=64)
    while wrapper is not None:
        yield wrapper.step(model(inputs).square().mean(), optimizer).applied
    while True:
        with torch.autocast(device.type, torch.float16):
            loss = model(inputs).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield bool(loss)


def trainers(name: str, device: torch.device) -> dict[str, Iterator[int]]:
    load = wmt_workload(device, _TINY | _MODELS[name], longest=6)
    load = replace(load, pieces=1, sentences=2)
    return {"stock": stock(load, torch.float16), "fp16": ours(load, {"precision.mode": "fp16"})}


def _against_stock(loops: Mapping[str, Iterator[int]], rounds: int) -> Rows:
    seconds = {name: [0.0] * rounds for name in loops}
    for turn in range(-_WARM_UP, rounds * _UPDATES):
        for name, loop in loops.items():
            began = time.perf_counter()
            next(loop)
            seconds[name][max(turn, 0) // _UPDATES] += (time.perf_counter() - began) * (turn >= 0)
    return [
        [name, spread([a / b for a, b in zip(own, seconds["stock"], strict=True)])]
        for name, own in seconds.items()
        if name != "stock"
    ]


def host(device: torch.device, rounds: int) -> Rows:
    """The time of an update at a width of 16, against stock AMP with a fused Adam. It needs a CUDA device"""
    groups = {"Six encoder layers, in one's own loop": {m: own_loop(m, device) for m in ("stock", "amp", "fp16")}}
    groups |= {f"Our {name}, in the trainer": trainers(name, device) for name in _MODELS}
    rows = [["", "", "Time, against stock"]]
    for name, loops in groups.items() if device.type == "cuda" else ():
        rows += [[name, *row] for row in _against_stock(loops, rounds)]
    return rows
