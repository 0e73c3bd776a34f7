"""Where a tensor comes from, which decides a product's mode where the operands' types cannot.

A half model is given its inputs whole, and what it derives from them in FP32 must not pass for a cast of its own. A
narrow mode has to know a weight that was transposed, copied or normalised. The marks are attributes, which
``torch.compile`` can follow.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.kernels.operations import kind_of
from fpharness.numerics.nested import floats_in, map_floats
from fpharness.numerics.tensors import HALF_TYPES

Call = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
_FROM_INPUT, _FROM_WEIGHT = "_fpharness_from_input", "_fpharness_from_weight"


def is_from_input(tensor: Tensor) -> bool:
    return getattr(tensor, _FROM_INPUT, False)


def is_from_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or getattr(tensor, _FROM_WEIGHT, False)


def is_weight(tensor: Tensor) -> bool:
    """A vector, such as a bias or a gain, is never narrowed."""
    return tensor.dim() > 1 and is_from_weight(tensor)


def marks_of(tensor: Tensor) -> dict[str, bool]:
    return {mark: True for mark in (_FROM_INPUT, _FROM_WEIGHT) if hasattr(tensor, mark)}


def markable(tensor: Tensor) -> Tensor:
    """Compiled code cannot take a mark off again, so there an input is marked on an alias."""
    aliased = torch.compiler.is_compiling() and tensor.dtype == torch.float32
    return tensor.view_as(tensor) if aliased else tensor


@contextmanager
def as_inputs(tensors: Sequence[Tensor]) -> Iterator[None]:
    """They are the caller's, so they are left as they came."""
    marked = [tensor for tensor in tensors if not is_from_input(tensor)]
    for tensor in marked:
        setattr(tensor, _FROM_INPUT, True)
    try:
        yield
    finally:
        for tensor in () if torch.compiler.is_compiling() else marked:
            vars(tensor).pop(_FROM_INPUT, None)


def _new_floats(result: Any, operands: list[Tensor]) -> list[Tensor]:
    made = floats_in(result) if isinstance(result, Tensor | tuple | list) else []
    return [tensor for tensor in made if not any(tensor is operand for operand in operands)]


def following_inputs(call: Call, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operands = floats_in((args, kwargs))
    if not any(map(is_from_input, operands)):
        return call(func, args, kwargs)
    try:
        result = call(func, args, kwargs)
    except RuntimeError:  # such as a sparse product, which takes operands of one type only
        half = [operand.dtype for operand in operands if operand.dtype in HALF_TYPES]
        if not half:
            raise
        return call(func, *map_floats(lambda t: t.to(half[0]) if is_from_input(t) else t, (args, kwargs)))
    chosen = any(arg is torch.float32 for arg in (*args, *kwargs.values())) or func is Tensor.float
    if chosen and kind_of(func) == "cast":  # it may have given back the input itself
        return result.view_as(result) if result.layout == torch.strided else result.clone()
    for tensor in _new_floats(result, operands):
        if tensor.dtype == torch.float32:
            setattr(tensor, _FROM_INPUT, True)
    return result


def following_weights(call: Call, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result, operands = call(func, args, kwargs), floats_in(args)
    weights = [operand for operand in operands if is_from_weight(operand)]
    if weights and not _looks_up_rows(func, args, result):
        for tensor in _new_floats(result, operands):
            if _is_still_a_weight(tensor, kind_of(func), operands, weights):
                setattr(tensor, _FROM_WEIGHT, True)
    return result


def _looks_up_rows(func: Any, args: Sequence[Any], result: Tensor) -> bool:
    by_ids = kind_of(func) == "indexing" and isinstance(args[1], Tensor) and result.dim() > args[0].dim() == 2
    return by_ids or kind_of(func) == "embedding"


def _is_still_a_weight(result: Tensor, kind: str, operands: list[Tensor], weights: list[Tensor]) -> bool:
    if kind == "linear" or "product" in kind or kind == "attention":  # of two factors, as in LoRA
        return all(isinstance(operand, nn.Parameter) for operand in operands)
    if kind == "cast":
        return operands[0] is weights[0]
    masked = any(weight.dim() > 1 and weight.shape == result.shape for weight in weights)
    return masked or len(weights) == len(operands)
