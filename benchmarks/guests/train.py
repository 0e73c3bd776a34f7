"""``train.py TOKENS|saved ARGUMENTS``: a real ``fpharness train``, of whichever version is on the path.

TOKENS is the length of a turn.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

measure, answers = sys.argv[1], os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
total = 0


def take_turns(self: Any) -> Iterator[Any]:
    global total
    saved = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):  # or its half copy
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    if not total and not sys.stdin.readline():
        os._exit(0)
    if measure == "saved":
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            yield from attempt(self)
        answers.write(f"{sum(storage.nbytes() for storage in saved.values())}\n")
        return
    for event in attempt(self):
        total += getattr(event, "tokens", 0)
        yield event
    if total >= int(measure):
        answers.write(f"{total}\n")
        total = 0


if __name__ == "__main__":
    from fpharness.cli.main import main
    from fpharness.translation.training.trainer import Trainer

    attempt, Trainer.attempt = Trainer.attempt, take_turns  # type: ignore[method-assign]
    sys.argv[1] = "train"
    main()
