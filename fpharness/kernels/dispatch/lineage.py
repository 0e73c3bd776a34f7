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

from fpharness.kernels.context import note_high_precision_matmul
from fpharness.kernels.dispatch.kinds import kind_of, name_of
from fpharness.numerics.nested import floats_in

Call = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
_FROM_INPUT, _FROM_WEIGHT = "_fpharness_from_input", "_fpharness_from_weight"
_HIGHER_ORDER = ("flex_attention", "cond", "while_loop", "map_impl", "scan")  # whose traced results take no mark
_COPIES_IN = ("copy_", "__setitem__")
_OTHER_PRODUCTS = ("addmm_", "addmv_", "addbmm_", "baddbmm_")  # with no rule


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
    return tensor.view_as(tensor) if torch.compiler.is_compiling() else tensor


@contextmanager
def as_inputs(tensors: Sequence[Tensor]) -> Iterator[None]:
    """They are the caller's, so they are left as they came."""
    marked = [tensor for tensor in tensors if not (is_from_input(tensor) or is_from_weight(tensor))]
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
    result = call(func, args, kwargs)
    chosen = any(arg is torch.float32 for arg in (*args, *kwargs.values())) or func is Tensor.float
    if chosen and kind_of(func) == "cast":  # it may have given back the input itself
        return result.view_as(result) if result.layout == torch.strided else result.clone()
    for tensor in _new_floats(result, operands):
        if tensor.dtype == torch.float32:
            setattr(tensor, _FROM_INPUT, True)
    return result


def following_weights(call: Call, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result, name = call(func, args, kwargs), name_of(func)
    if name in _COPIES_IN and isinstance(args[-1], Tensor) and is_weight(args[-1]) and not is_from_input(args[0]):
        setattr(args[0], _FROM_WEIGHT, True)
    if not isinstance(result, Tensor | tuple | list) or isinstance(result, torch.Size) or name in _HIGHER_ORDER:
        return result
    operands = floats_in(args)
    into_place = kwargs.get("out") is not None and "product" in kind_of(func)
    if (into_place or name in _OTHER_PRODUCTS) and any(map(is_weight, operands)) and not torch.compiler.is_compiling():
        note_high_precision_matmul()
    for tensor in _new_floats(result, operands) if operands else ():
        if mark := _mark_for(tensor, func, args, operands):
            setattr(tensor, mark, True)
    return result


def _mark_for(result: Tensor, func: Any, args: Sequence[Any], operands: list[Tensor]) -> str | None:
    """An activation, a weight, or else neither, as a mask or noise is."""
    kind, name = kind_of(func), name_of(func)
    if name.startswith("new") or name.endswith("_like"):
        return None
    operands = operands[:1] if kind == "cast" else operands
    by_ids = kind == "indexing" and isinstance(args[1], Tensor) and result.dim() > args[0].dim() == 2
    if by_ids or kind == "embedding" or any(map(is_from_input, operands)):
        return _FROM_INPUT
    weights = [operand for operand in operands if is_from_weight(operand)]
    masked = any(is_weight(weight) and weight.shape == result.shape for weight in weights)
    edited = (masked and "product" not in kind and kind != "linear") or (len(weights) > 0 and kind == "join")
    return _FROM_WEIGHT if edited or len(weights) == len(operands) else None
