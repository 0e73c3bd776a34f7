"""``train.py TOKENS|saved ARGUMENTS``: a real ``fpharness train``, of whichever version is on the path.

TOKENS is the length of a turn.
"""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

measure, answers = sys.argv[1], os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
total = 0


def finished_attempt(trainer: Any) -> Any:
    """Before 0.4, an attempt was a generator of its events."""
    return list(outcome) if isinstance(outcome := attempt(trainer), Iterator) else outcome


def take_turns(self: Any) -> Any:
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
            outcome = finished_attempt(self)
        answers.write(f"{sum(storage.nbytes() for storage in saved.values())}\n")
        return outcome
    outcome = finished_attempt(self)
    total += getattr(outcome[0] if isinstance(outcome, list) else outcome, "tokens", 0)
    if total >= int(measure):
        answers.write(f"{total}\n")
        total = 0
    return outcome


if __name__ == "__main__":
    import fpharness
    from fpharness.cli.main import main

    home = (
        "fpharness.training"
        if (Path(fpharness.__file__).parent / "training").is_dir()
        else "fpharness.translation.training"
    )
    trainer = import_module(f"{home}.trainer").Trainer
    attempt, trainer.attempt = trainer.attempt, take_turns
    sys.argv[1] = "train"
    main()
