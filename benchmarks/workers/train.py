"""``train.py TOKENS|saved ARGUMENTS`` runs ``fpharness train ARGUMENTS``, and pauses it between turns.

It patches the trainer of whichever fpharness is on the import path, so it can also time an older release.

With a number, each turn trains on that many tokens. With ``saved``, each turn is one attempt, and replies with the
bytes of activations that autograd saved for the backward pass.
"""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

measure, replies = sys.argv[1], os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
total = 0


def run_attempt(trainer: Any) -> Any:
    """Run one attempt to its end. Before release 0.4, ``Trainer.attempt`` was a generator of events."""
    return list(outcome) if isinstance(outcome := attempt(trainer), Iterator) else outcome


def attempt_in_turns(self: Any) -> Any:
    global total
    saved = {}

    def record_saved(tensor: torch.Tensor) -> torch.Tensor:
        # Leave out the weights. A half-precision copy of a weight also counts as a Parameter.
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    if not total and not sys.stdin.readline():
        os._exit(0)
    if measure == "saved":
        with torch.autograd.graph.saved_tensors_hooks(record_saved, lambda tensor: tensor):
            outcome = run_attempt(self)
        replies.write(f"{sum(storage.nbytes() for storage in saved.values())}\n")
        return outcome
    outcome = run_attempt(self)
    total += getattr(outcome[0] if isinstance(outcome, list) else outcome, "tokens", 0)
    if total >= int(measure):
        replies.write(f"{total}\n")
        total = 0
    return outcome


if __name__ == "__main__":
    import fpharness
    from fpharness.cli.main import main

    package = (
        "fpharness.training"
        if (Path(fpharness.__file__).parent / "training").is_dir()
        else "fpharness.translation.training"
    )
    trainer = import_module(f"{package}.trainer").Trainer
    attempt, trainer.attempt = trainer.attempt, attempt_in_turns
    sys.argv[1] = "train"
    main()
