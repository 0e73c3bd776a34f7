"""What a kernel may be given. It trusts its addresses, so a mistake that got past these checks would be a crash.

Every tensor goes through ``buffer``, in ``compiler.py``. The function that starts a kernel ties the tensors to the
sizes that it passes, with ``shaped`` and ``indices``.
"""

import torch
from torch import Tensor

from fpharness.kernels.cpu.arrays import ELEMENTS
from fpharness.kernels.cpu.target import is_plain


def buffer(tensor: Tensor) -> Tensor:
    """The tensor, with its values one after another in memory that exists. Keep it until the kernel has run."""
    if not (is_plain(tensor) and tensor.dtype in ELEMENTS):
        raise TypeError(
            f"A CPU kernel needs a plain, dense tensor of its own types, and cannot take this "
            f"{type(tensor).__name__} of {tensor.dtype} on {tensor.device}"
        )
    if not tensor.is_contiguous():
        raise ValueError(f"A CPU kernel needs contiguous memory, and cannot take the strides {tensor.stride()}")
    if tensor._is_zerotensor():  # autograd's, which has no memory
        return tensor.clone()
    size, held = tensor.nbytes, tensor.untyped_storage().nbytes()
    if size and tensor.storage_offset() * tensor.itemsize + size > held:
        raise RuntimeError(f"A tensor of shape {tuple(tensor.shape)} has a storage of {held} bytes. Was it freed?")
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def shaped(tensor: Tensor, *shape: int) -> Tensor:
    """The tensor, contiguous, if it has this shape."""
    if tensor.shape != shape:
        raise ValueError(f"Expected a tensor of shape {shape}, and got one of shape {tuple(tensor.shape)}")
    return tensor.contiguous()


def indices(tensor: Tensor, limit: int, *shape: int) -> Tensor:
    """Likewise, if each of its values is an index into ``limit`` things."""
    if tensor.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"Indices must be integers of 32 or 64 bits, and these are {tensor.dtype}")
    tensor = shaped(tensor, *shape).long()
    for index in map(int, tensor.aminmax()):
        if not 0 <= index < limit:
            raise IndexError(f"Index {index} is out of bounds for a size of {limit}")
    return tensor


def span(matrix: Tensor) -> Tensor:
    """Its memory from the first value to the last, for a kernel that is told the strides."""
    if matrix.is_contiguous():
        return matrix
    (height, width), (down, across) = matrix.shape, matrix.stride()
    return matrix.as_strided(((height - 1) * down + (width - 1) * across + 1,), (1,))
