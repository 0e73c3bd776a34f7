"""Timing contenders in turn. Each lives in its own process, so none inherits another's memory or allocator settings."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

from fpharness.machine.devices import peak_memory

# Builds what it needs, then gives an iterator: each item is one piece of work done, as a count of its tokens.
Contender = Callable[[], Iterator[int]]
Rows = list[list[str]]


@dataclass
class Result:
    rates: list[float] = field(default_factory=list)  # tokens per second, for each round
    memory: int = 0  # the peak, above the idle process

    @property
    def median(self) -> float:
        return statistics.median(self.rates)

    def against(self, other: "Result") -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.rates, other.rates, strict=True)]


def spread(values: list[float], style: str = ".2f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def _serve(contender: Contender, device: torch.device, connection: Any) -> None:
    torch.optim.Adam([torch.zeros(1)])  # its first use imports a good deal, which belongs to the idle process
    idle, work = peak_memory(device), contender()
    while pieces := connection.recv():
        began = time.perf_counter()
        tokens = sum(islice(work, pieces))
        if device.type == "cuda":
            torch.cuda.synchronize()
        connection.send((tokens, time.perf_counter() - began, peak_memory(device) - idle))


def race(
    contenders: Mapping[str, Contender], device: torch.device, rounds: int, pieces: int, warm_up: int
) -> dict[str, Result]:
    context, results = multiprocessing.get_context("spawn"), {name: Result() for name in contenders}
    connections = {}
    for name, contender in contenders.items():
        connections[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(contender, device, theirs), daemon=True).start()
        theirs.close()
    for connection in connections.values():
        connection.send(warm_up)
        connection.recv()
    for _ in range(rounds):
        totals = {name: np.zeros(2) for name in contenders}
        for _ in range(pieces):  # turns are short, so that a drift in the machine's speed hits all alike
            for name, connection in connections.items():
                connection.send(1)
                *done, results[name].memory = connection.recv()
                totals[name] += done
        for name, (tokens, seconds) in totals.items():
            results[name].rates.append(tokens / seconds)
    for connection in connections.values():
        connection.send(0)
    for process in context.active_children():
        process.join()
    return results


def turn_about(
    loops: Mapping[str, Iterator[int]], rounds: int, pieces: int = 10, warm_up: int = 12
) -> dict[str, Result]:
    """Pieces a second, in this process, so that a simulated CUDA device can run it. Each piece waits for its device."""
    seconds = {name: list[float]() for name in loops}
    for _ in range(warm_up + rounds * pieces):
        for name, loop in loops.items():
            began = time.perf_counter()
            next(loop)
            seconds[name].append(time.perf_counter() - began)
    return {name: Result([*1 / np.median(np.reshape(own[warm_up:], (rounds, -1)), 1)]) for name, own in seconds.items()}
