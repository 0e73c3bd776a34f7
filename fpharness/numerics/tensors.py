"""Helpers for casting and measuring tensors, which may be sharded across processes."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_CACHED_VALUES = 2**18
HALF_TYPES = (torch.float16, torch.bfloat16)
ROUNDS_TO_NEAREST = "_fpharness_rounds_to_nearest"


def rounds_to_nearest(param: Tensor) -> bool:
    """Return True for a weight of ``bf16-cast``, whose gradient and optimizer state are also BF16."""
    return ROUNDS_TO_NEAREST in vars(param)


def stored(tensor: Tensor) -> Tensor:
    """Return this process's part of the tensor, without the implicit zeros of a sparse one."""
    if tensor.is_nested:
        return tensor.detach().values()
    return tensor.detach().coalesce().values() if tensor.is_sparse else local(tensor)


def is_sharded(tensor: Tensor) -> bool:
    # Duck-typed, because importing DTensor costs a single-process run about a second.
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """Return this process's shard, or the tensor itself if it is not sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return the full tensor. If the tensor is sharded, every rank must call this function."""
    if tensor.dtype == torch.int16 and is_sharded(tensor):  # torch.distributed cannot send int16
        return whole(tensor.int()).short()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard_like(full: Tensor, like: Tensor) -> Tensor:
    """Move ``full`` to the device of ``like``, and shard it in the same way."""
    if not is_sharded(like) or is_sharded(full):
        return full.to(like.device)
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(like, DTensor)
    return distribute_tensor(full.to(like.device), like.device_mesh, like.placements, src_data_rank=None)


def upcast(tensor: Tensor) -> Tensor:
    """Cast FP16 and BF16 to FP32, and return any other tensor unchanged."""
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor


def norm(tensor: Tensor) -> Tensor:
    return whole(torch.linalg.vector_norm(upcast(tensor)))


def global_norm(tensors: Iterable[Tensor]) -> float:
    norms = [norm(tensor.detach()) for tensor in tensors]
    if not norms:
        return 0.0
    return float(torch.linalg.vector_norm(torch.stack([n.to(norms[0].device) for n in norms]).cpu().double()))


def device_of(module: nn.Module, *inputs: Tensor) -> torch.device:
    """Return the device of the module's parameters or, if it has none, of its inputs."""
    for param in module.parameters():
        return param.device
    return inputs[0].device if inputs else torch.device("cpu")


def _is_finite(values: Tensor) -> bool:
    if values.is_floating_point() and values.numel():  # checking just the extremes avoids a full-size mask
        values = torch.stack(values.aminmax())
    return bool(values.isfinite().all())


def non_finite(named: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Return the names of the tensors whose local part has an infinity or a NaN."""
    return list(dict.fromkeys(name for name, tensor in named if not _is_finite(stored(tensor.detach()))))


def nudged(weight: Tensor, size: float, seed: int) -> Tensor:
    """Return the weight with each value moved randomly up or down by the fraction ``size``."""
    # A new generator leaves torch's own untouched, and gives a tied weight the same signs under each of its names.
    signs = torch.randint(2, weight.shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return weight + weight * shard_like(signs, weight) * size


def in_cache(first: Tensor, *others: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Split the tensors into matching chunks of rows that fit a CPU's cache. On a GPU, return them as one chunk."""
    if not first.is_cpu or torch.compiler.is_compiling() or first.numel() <= _CACHED_VALUES:
        return [(first, *others)]
    rows = max(1, _CACHED_VALUES // first[0].numel())
    return zip(*(tensor.split(rows) for tensor in (first, *others)), strict=True)
