"""What a kernel may be given. It trusts its addresses, so a mistake that got past these checks would be a crash.

``compiler.py`` puts every tensor through ``buffer``. The function that starts a kernel ties the tensors to the sizes
that it passes, with ``shaped`` and ``indices``.
"""

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.target import is_plain
from fpharness.torch_compat import is_zero_tensor, shares_its_storage


class Checked:
    """A tensor that ``buffer`` need not see: one from ``readable``, or one that was just made for the kernel."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def readable(tensor: Tensor) -> Tensor:
    """The tensor or a copy, whose values are in memory where its strides say. Keep it until the kernel has run."""
    if not is_plain(tensor):
        raise TypeError(
            f"A CPU kernel needs a dense tensor, and cannot take this {type(tensor).__name__} on {tensor.device}"
        )
    if is_zero_tensor(tensor):  # autograd's, which has no memory
        return tensor.clone()
    if shares_its_storage(tensor) or not tensor.data_ptr():  # only someone else who holds it can have shrunk it
        try:
            tensor.as_strided(tensor.shape, tensor.stride())
        except RuntimeError as error:
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} outgrows its storage. Was it freed?"
            ) from error
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def buffer(tensor: Tensor) -> Tensor:
    """Likewise, for a kernel that is told no strides."""
    tensor = readable(tensor)
    if not tensor.is_contiguous():
        raise ValueError(f"A CPU kernel needs contiguous memory, and cannot take the strides {tensor.stride()}")
    return tensor


def shaped(tensor: Tensor, *shape: int) -> Tensor:
    """The tensor, contiguous, if it has this shape."""
    if tensor.shape != shape:
        raise ValueError(f"Expected a tensor of shape {shape}, and got one of shape {tuple(tensor.shape)}")
    return tensor.contiguous()


def indices(tensor: Tensor, limit: int, *shape: int) -> Tensor:
    """The tensor, contiguous, if it has this shape and each value is an index into ``limit`` things."""
    if tensor.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"Indices must be integers of 32 or 64 bits, and these are {tensor.dtype}")
    tensor = shaped(tensor, *shape).long()
    for index in map(int, tensor.aminmax()):
        if not 0 <= index < limit:
            raise IndexError(f"Index {index} is out of bounds for a size of {limit}")
    return tensor
