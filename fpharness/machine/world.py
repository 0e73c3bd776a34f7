"""The processes of one distributed run. They all run the same code, and only rank 0, the leader, writes files."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fpharness.errors import InputError, LostProcessError, RunError
from fpharness.machine.launch import RENDEZVOUS

_CONNECTION_ERROR = re.compile(r"gloo|nccl|Connection (closed|reset)|Timed out|Broken pipe", re.IGNORECASE)

T = TypeVar("T")


class World:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.leads = rank == 0

    def share(self, value: T) -> list[T]:
        """Return every process's ``value``, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def highest(self, number: int) -> int:
        """Return the largest ``number`` that any process passed."""
        if self.size == 1:
            return number
        tensor = torch.tensor(number)  # on the CPU, to avoid synchronizing with the GPU
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def on_leader(self, work: Callable[[], T]) -> T:
        """Run ``work`` on the leader only, and return its result in every process.

        If ``work`` raises an ``InputError``, a ``RunError`` or an ``OSError``, every process raises that error.
        """
        outcome: Any = None
        try:
            outcome = work() if self.leads else None
        except (InputError, RunError, OSError) as error:
            outcome = error
        outcomes = [outcome]
        if self.size > 1:
            dist.broadcast_object_list(outcomes, 0)
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        return outcomes[0]

    def split(self, work: Callable[[list[Any]], list[T]], items: list[Any]) -> list[T]:
        """Divide ``items`` among the processes, run ``work`` on each share, and return all results in their order."""
        parts = self.share(work(items[self.rank :: self.size]))
        return [parts[index % self.size][index // self.size] for index in range(len(items))]


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


@contextmanager
def joined_world(device: torch.device, timeout: float) -> Iterator[World]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rank, size = int(os.environ.get("RANK", 0)), process_count()
    if size == 1:
        yield World(device)
        return
    try:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, os.environ.get(RENDEZVOUS), timedelta(seconds=timeout), size, rank)
    except (RuntimeError, ValueError) as error:
        raise LostProcessError(f"Process {rank} could not join the others: {str(error).splitlines()[0]}") from None
    try:
        yield World(device, rank, size)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or (type(error) is RuntimeError and _CONNECTION_ERROR.search(str(error))):
            raise LostProcessError(
                f"Process {rank} lost contact with another process of the run, and stopped."
            ) from None
        raise
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
