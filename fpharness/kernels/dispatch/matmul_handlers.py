"""The rules for matmuls, and for the functions that hold some: attention and the recurrent layers."""

from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.context import note_high_precision_matmul
from fpharness.kernels.dispatch.contraction import as_linear_layers, grouped_linear
from fpharness.kernels.dispatch.dtype_handlers import (
    Args,
    Kwargs,
    autocasting,
    fp32_only,
    in_fp32,
    of_mixed_types,
    with_scope,
)
from fpharness.kernels.dispatch.kinds import name_of
from fpharness.kernels.dispatch.lineage import is_weight
from fpharness.kernels.dispatch.masks import fitted_to_fp16
from fpharness.kernels.dispatch.recurrent import run_stack
from fpharness.kernels.dispatch.scope import Handler, Scope, as_written, mode_for
from fpharness.kernels.matmul import Matmul, compound_matmul, linear
from fpharness.kernels.ops.lstm import lstm_cell, lstm_stack
from fpharness.kernels.ops.multi_head_attention import torchs_attention
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import floats_in
from fpharness.numerics.rounding import dtype_of

_MASK_ARGUMENTS = ("attn_mask", "key_padding_mask")


def _torch_does_alike(scope: Scope, operands: list[Tensor]) -> bool:
    """Whether a GPU's own products are already the mode's, so that a rule would only cost the host its time."""
    mode = scope.mode
    if mode is None or mode.operands or not operands or operands[0].is_cpu or torch.compiler.is_compiling():
        return False
    dtype = dtype_of(mode.compute)
    others = {operand.dtype for operand in operands} - {dtype}
    if not autocasting(operands):
        return not others
    return mode.autocast and torch.get_autocast_dtype(operands[0].device.type) == dtype and others <= {torch.float32}


def _linear(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not kwargs and _torch_does_alike(scope, floats_in(args)):
        return func(*args)
    given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
    operands = [given[name] for name in ("input", "weight", "bias") if given.get(name) is not None]
    if not all(operand.is_floating_point() for operand in operands):
        return func(*args, **kwargs)
    return linear(given["input"], given["weight"], given.get("bias"), mode_for(scope.mode, operands))


def _wide_mode(scope: Scope, operands: list[Tensor]) -> Mode:
    """The mode of a product that we cannot narrow."""
    mode = mode_for(scope.mode, operands)
    if mode.operands is not None and not torch.compiler.is_compiling() and any(map(is_weight, operands)):
        note_high_precision_matmul()
    return mode


def _narrow_mode(scope: Scope, args: Args, kwargs: Kwargs) -> Mode | None:
    if scope.mode is None or scope.mode.operands is None or kwargs or not (operands := floats_in(args)):
        return None
    return mode if (mode := mode_for(scope.mode, operands)).operands is not None else None


def _lstm_cell(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    mode = mode_for(scope.mode, floats_in((args, kwargs)))
    if kwargs or not (mode.operands or (mode.scaled and args[0].is_cpu)):
        return _compound(scope, func, args, kwargs)
    with as_written(args[0].device):
        return lstm_cell(args[0], args[1], args[2:], mode)


def _lstm_stack(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    state = next((arg for arg in args if isinstance(arg, list | tuple)), ())
    if not (mode := _narrow_mode(scope, args, kwargs)) or state[0].shape != state[1].shape:  # it has projections
        return _compound(scope, func, args, kwargs, stack=True)
    with as_written(args[0].device):
        return lstm_stack(args, mode)


def _narrowed(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    mode = _narrow_mode(scope, args, {})
    return None if mode is None else as_linear_layers(func, args, kwargs, mode)


def _product(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (operands := floats_in((args, kwargs))):
        return func(*args, **kwargs)
    if (result := _narrowed(scope, func, args, kwargs)) is not None:
        return result
    if any(operand.layout not in (torch.strided, torch.jagged) for operand in operands):
        return _compound(scope, func, args, kwargs)
    product = Matmul(_wide_mode(scope, operands), operands[0].device)
    if product.dtype == torch.float16 and name_of(func) == "baddbmm" and args:  # attention's mask is added so
        args = fitted_to_fp16(args[0]), *args[1:]
    with as_written(operands[0].device):
        return product.through(func, args, kwargs)


def _grouped_product(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("inputs", "weights", "offs", "bias"), args, strict=False)) | kwargs
    inputs, weights = args[:2]
    product = Matmul(mode_for(scope.mode, (inputs, weights)), inputs.device)
    on_units = product.mode.operands is None and not inputs.is_cpu
    experts = (inputs.dim(), weights.dim()) == (2, 3) and given.get("bias") is None
    if on_units or not experts or torch.compiler.is_compiling():
        return _product(scope, func, args, kwargs)
    return grouped_linear(inputs, weights, given["offs"], product.mode)


def _attention(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A CPU forms the scores in FP32, and adds the mask as it is."""
    given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
    operands = [given[name] for name in ("query", "key", "value")]
    product = compound_matmul(_wide_mode(scope, operands), device := operands[0].device)
    with as_written(device):
        if (fused := torchs_attention(product, **given)) is not None:
            return fused
        if (mask := given.pop("attn_mask", None)) is not None and mask.is_floating_point():
            mask = (fitted_to_fp16(mask) if product.unit == torch.float16 else mask).to(product.unit)
        return product.through(partial(func, attn_mask=mask), (), given)


def _compound(scope: Scope, func: Any, args: Args, kwargs: Kwargs, stack: bool = False) -> Any:
    operands = floats_in((args, kwargs))
    product = compound_matmul(_wide_mode(scope, operands), operands[0].device)
    with as_written(operands[0].device):
        if stack and product.mode.half and not kwargs:
            return run_stack(func, args, product)
        return product.through(func, args, kwargs)


def _promoting_product(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    operands = floats_in((args, kwargs))
    if not autocasting(operands):
        return _product(scope, func, args, kwargs)
    if (result := _narrowed(scope, func, args, kwargs)) is not None:
        return result
    _wide_mode(scope, operands)
    with as_written(operands[0].device):  # without autocast, a product keeps its operands' type
        return (in_fp32 if of_mixed_types(operands) else _product)(scope, func, args, kwargs)


def _sparse_product(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Autocast has no rule for a sparse matmul, so there it stays in FP32."""
    left_alone = autocasting(floats_in((args, kwargs))) and _narrow_mode(scope, args, {}) is None
    return (fp32_only if left_alone else _compound)(scope, func, args, kwargs)


def _linear_and_loss(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Take it apart into its matmul and its loss. torch's chunked version would hide the matmul from the mode."""
    return with_scope(scope, func, args, kwargs | {"options": None})


# A scope is switched off inside the calls that it sees, and this one holds products and a softmax. This copy does not
# announce itself, so the scope can stay on. redispatch_function would do the same, but cannot be compiled.
_unannounced_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda operands: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def _multi_head_attention(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    to_fit = any(mask.dtype != torch.float16 for mask in floats_in([kwargs.get(name) for name in _MASK_ARGUMENTS]))
    if _torch_does_alike(scope, floats_in((args, kwargs))) and not (to_fit and scope.mode and scope.mode.scaled):
        return func(*args, **kwargs)
    with scope:
        return _unannounced_attention(*args, **kwargs)


MATMUL_RULES: dict[str, Handler] = {
    "linear": _linear,
    "product": _product,
    "grouped product": _grouped_product,
    "lstm cell": _lstm_cell,
    "lstm stack": _lstm_stack,
    "attention": _attention,
    "recurrent cell": _compound,
    "recurrent stack": partial(_compound, stack=True),
    "multi-head attention": _multi_head_attention,
    "promoting product": _promoting_product,
    "sparse product": _sparse_product,
    "linear and loss": _linear_and_loss,
}
