"""Tracks whether a tensor was computed from the model's inputs or from its weights, which its dtype cannot show.

The scope marks the result of each call according to the marks on its operands. There are two uses:

- A half-precision model receives its inputs in FP32. An FP32 tensor computed from them must not be mistaken for one
  that the model cast to FP32 on purpose, to get an FP32 matmul.
- A quantized mode quantizes only the matmuls that have a weight. It must recognize a weight that has been transposed,
  copied or normalized.

The marks are attributes of the tensor, because ``torch.compile`` can trace those.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.kernels.context import note_high_precision_matmul
from fpharness.kernels.dispatch.kinds import kind_of, name_of
from fpharness.numerics.nested import floats_in

_FROM_INPUT, _FROM_WEIGHT = "_fpharness_from_input", "_fpharness_from_weight"
_HIGHER_ORDER = ("flex_attention", "cond", "while_loop", "map_impl", "scan")  # their traced results cannot be marked
_COPY_INTO = ("copy_", "__setitem__")
_IN_PLACE_MATMULS = ("addmm_", "addmv_", "addbmm_", "baddbmm_")  # no handler quantizes these


def is_from_input(tensor: Tensor) -> bool:
    return getattr(tensor, _FROM_INPUT, False)


def is_from_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or getattr(tensor, _FROM_WEIGHT, False)


def is_weight(tensor: Tensor) -> bool:
    """Return True for a weight matrix. A vector, such as a bias or a gain, is never quantized."""
    return tensor.dim() > 1 and is_from_weight(tensor)


def marks_of(tensor: Tensor) -> dict[str, bool]:
    return {mark: True for mark in (_FROM_INPUT, _FROM_WEIGHT) if hasattr(tensor, mark)}


def markable(tensor: Tensor) -> Tensor:
    """Return a tensor that is safe to mark. In compiled code, which cannot remove a mark, return an alias."""
    return tensor.view_as(tensor) if torch.compiler.is_compiling() else tensor


@contextmanager
def as_inputs(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Mark ``tensors`` as the model's inputs for a block. The caller owns the tensors, so the marks do not stay."""
    marked = [tensor for tensor in tensors if not (is_from_input(tensor) or is_from_weight(tensor))]
    for tensor in marked:
        setattr(tensor, _FROM_INPUT, True)
    try:
        yield
    finally:
        for tensor in () if torch.compiler.is_compiling() else marked:
            vars(tensor).pop(_FROM_INPUT, None)


def _new_floats(result: Any, operands: list[Tensor]) -> list[Tensor]:
    results = floats_in(result) if isinstance(result, Tensor | tuple | list) else []
    return [tensor for tensor in results if not any(tensor is operand for operand in operands)]


def track_inputs(result: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return ``result``, with its FP32 tensors marked if an operand came from an input. A cast to FP32 gets no mark."""
    if getattr(result, "dtype", None) != torch.float32 and not isinstance(result, tuple | list):
        return result
    operands = floats_in((args, kwargs))
    if not any(map(is_from_input, operands)):
        return result
    asks_for_fp32 = any(arg is torch.float32 for arg in (*args, *kwargs.values())) or func is Tensor.float
    if asks_for_fp32 and kind_of(func) == "cast":  # a no-op cast returns the marked tensor, so make a new one
        return result.view_as(result) if result.layout == torch.strided else result.clone()
    for tensor in _new_floats(result, operands):
        if tensor.dtype == torch.float32:
            setattr(tensor, _FROM_INPUT, True)
    return result


def track_weights(result: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return ``result``, with its tensors marked as weights or activations.

    Also report a matmul with a weight that bypassed the handlers, and so was not quantized.
    """
    name = name_of(func)
    if name in _COPY_INTO and isinstance(args[-1], Tensor) and is_weight(args[-1]) and not is_from_input(args[0]):
        setattr(args[0], _FROM_WEIGHT, True)
    if not isinstance(result, Tensor | tuple | list) or isinstance(result, torch.Size) or name in _HIGHER_ORDER:
        return result
    operands = floats_in(args)
    skips_handler = name in _IN_PLACE_MATMULS or (kwargs.get("out") is not None and "matmul" in kind_of(func))
    if skips_handler and any(map(is_weight, operands)) and not torch.compiler.is_compiling():
        note_high_precision_matmul()
    for tensor in _new_floats(result, operands) if operands else ():
        if mark := _mark_for(tensor, func, args, operands):
            setattr(tensor, mark, True)
    return result


def _mark_for(result: Tensor, func: Any, args: Sequence[Any], operands: list[Tensor]) -> str | None:
    """Return the mark for an activation or a weight, or None if the result is neither, such as a mask or noise."""
    kind, name = kind_of(func), name_of(func)
    if name.startswith("new") or name.endswith("_like"):
        return None
    operands = operands[:1] if kind == "cast" else operands
    is_lookup = kind == "indexing" and isinstance(args[1], Tensor) and result.dim() > args[0].dim() == 2
    if is_lookup or kind == "embedding" or any(map(is_from_input, operands)):
        return _FROM_INPUT
    weights = [operand for operand in operands if is_from_weight(operand)]
    same_shape = any(is_weight(weight) and weight.shape == result.shape for weight in weights)
    elementwise = same_shape and "matmul" not in kind and kind != "linear"  # as when a weight is masked or scaled
    joined = len(weights) > 0 and kind == "join"
    return _FROM_WEIGHT if elementwise or joined or len(weights) == len(operands) else None
