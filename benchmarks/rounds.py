"""Times several programs fairly on a machine whose speed drifts.

The programs are called *contenders*. They take short *turns*, so that a drift affects them all equally. A *round* is
several turns of each, and gives one throughput per contender. Speedups are computed within a round.
"""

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

# A contender sets itself up and returns an iterator. Each next() does one turn, and yields the tokens processed.
Contender = Callable[[], Iterator[int]]
Rows = list[list[str]]


@dataclass
class Result:
    throughputs: list[float] = field(default_factory=list)  # tokens per second, for each round
    memory: int = 0  # the peak in bytes, minus that of the idle process

    def speedup_over(self, other: "Result") -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.throughputs, other.throughputs, strict=True)]


def median_and_range(values: list[float], style: str = ".2f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def fastest_stock(results: Mapping[str, Result]) -> str:
    """Return the name of the fastest contender that is stock PyTorch."""
    stock = (name for name in results if name.startswith("stock"))
    return max(stock, key=lambda name: statistics.median(results[name].throughputs))


def against_fastest(results: Mapping[str, Result]) -> Rows:
    peer = results[fastest_stock(results)]
    return [
        [name, median_and_range(result.throughputs, ",.0f"), median_and_range(result.speedup_over(peer))]
        for name, result in results.items()
    ]


def _serve(contender: Contender, device: torch.device, connection: Any) -> None:
    torch.optim.Adam([torch.zeros(1)])  # the first optimizer triggers large imports, which should count as idle memory
    idle, work = peak_memory(device), contender()
    while turns := connection.recv():
        began = time.perf_counter()
        tokens = sum(islice(work, turns))
        if device.type == "cuda":
            torch.cuda.synchronize()
        connection.send((tokens, time.perf_counter() - began, peak_memory(device) - idle))


def time_in_processes(
    contenders: Mapping[str, Contender], device: torch.device, rounds: int, turns: int, warm_up: int
) -> dict[str, Result]:
    """Run each contender in its own process, so that none inherits another's memory or allocator settings."""
    context, results = multiprocessing.get_context("spawn"), {name: Result() for name in contenders}
    connections = {}
    for name, contender in contenders.items():
        connections[name], child_end = context.Pipe()
        context.Process(target=_serve, args=(contender, device, child_end), daemon=True).start()
        child_end.close()
    for connection in connections.values():
        connection.send(warm_up)
        connection.recv()
    for _ in range(rounds):
        totals = {name: np.zeros(2) for name in contenders}
        for _ in range(turns):
            for name, connection in connections.items():
                connection.send(1)
                *done, results[name].memory = connection.recv()
                totals[name] += done
        for name, (tokens, seconds) in totals.items():
            results[name].throughputs.append(tokens / seconds)
    for connection in connections.values():
        connection.send(0)
    for process in context.active_children():
        process.join()
    return results


def time_in_this_process(
    loops: Mapping[str, Iterator[int]], rounds: int, turns: int = 10, warm_up: int = 12
) -> dict[str, Result]:
    """Measure each loop's turns per second. A turn must synchronize with its device before it yields.

    There are no subprocesses, so this also works on a simulated CUDA device.
    """
    seconds = {name: list[float]() for name in loops}
    for _ in range(warm_up + rounds * turns):
        for name, loop in loops.items():
            began = time.perf_counter()
            next(loop)
            seconds[name].append(time.perf_counter() - began)
    by_round = {name: np.reshape(times[warm_up:], (rounds, -1)) for name, times in seconds.items()}
    return {name: Result(list(1 / np.median(times, 1))) for name, times in by_round.items()}
