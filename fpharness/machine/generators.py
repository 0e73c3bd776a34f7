"""The global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _gpus_in_use() -> tuple[str, range]:
    """Return the type of this machine's GPUs, such as cuda or mps, and their indices. Do not initialize any."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return "cpu", range(0)
    module = torch.get_device_module(accelerator)
    in_use = not hasattr(module, "is_initialized") or module.is_initialized()  # MPS needs no initializing
    return accelerator.type, range(module.device_count() if in_use else 0)


def torch_generator_states() -> list[torch.Tensor]:
    """Return the states of torch's generators for the CPU and for the current GPU."""
    kind, gpus = _gpus_in_use()
    return [torch.get_rng_state(), *([torch.get_device_module(kind).get_rng_state()] if gpus else [])]


@contextmanager
def generators_kept() -> Iterator[None]:
    """Restore the state of all the generators when the block ends."""
    python, numpy = random.getstate(), np.random.get_state()
    kind, gpus = _gpus_in_use()
    try:
        with torch.random.fork_rng(gpus, device_type=kind):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
