"""Checks on the tensors that a kernel is given. Kernels do no bounds checks, so a bad tensor would crash the process.

``compiler.py`` passes every tensor through ``buffer``. It cannot know how large a tensor must be, so the function that
launches a kernel checks that, with ``require_shape`` and ``require_indices``.
"""

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.target import is_plain
from fpharness.torch_compat import is_zero_tensor, shares_its_storage


class Checked:
    """Marks a tensor that can skip ``buffer``, because it comes from ``materialize`` or was just allocated."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def materialize(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy if its values are lazy, as in a ZeroTensor or a negated view.

    The caller must keep the result alive until the kernel has run.
    """
    if not is_plain(tensor):
        raise TypeError(f"A CPU kernel needs a dense CPU tensor, not this {type(tensor).__name__} on {tensor.device}")
    if is_zero_tensor(tensor):  # autograd's lazy zeros have no memory
        return tensor.clone()
    if shares_its_storage(tensor) or not tensor.data_ptr():  # another holder may have resized the storage
        try:
            tensor.as_strided(tensor.shape, tensor.stride())
        except RuntimeError as error:
            raise RuntimeError(f"The storage is too small for shape {tuple(tensor.shape)}. Was it freed?") from error
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def buffer(tensor: Tensor) -> Tensor:
    """Materialize the tensor, and raise unless it is contiguous."""
    tensor = materialize(tensor)
    if not tensor.is_contiguous():
        raise ValueError(f"A CPU kernel needs contiguous memory, and cannot take the strides {tensor.stride()}")
    return tensor


def require_shape(tensor: Tensor, *shape: int) -> Tensor:
    """Return the tensor, made contiguous. Raise unless it has this shape."""
    if tensor.shape != shape:
        raise ValueError(f"Expected a tensor of shape {shape}, and got one of shape {tuple(tensor.shape)}")
    return tensor.contiguous()


def require_size(tensor: Tensor, size: int) -> Tensor:
    """Return the tensor, made contiguous. Raise unless it has this many values, in any shape."""
    return require_shape(tensor, *(tensor.shape if tensor.numel() == size else (size,)))


def require_indices(tensor: Tensor, limit: int, *shape: int) -> Tensor:
    """Return the tensor as contiguous int64. Raise unless it has this shape and its values are in ``range(limit)``."""
    if tensor.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"Indices must be integers of 32 or 64 bits, and these are {tensor.dtype}")
    tensor = require_shape(tensor, *shape).long()
    for index in map(int, tensor.aminmax()):
        if not 0 <= index < limit:
            raise IndexError(f"Index {index} is out of bounds for a size of {limit}")
    return tensor
