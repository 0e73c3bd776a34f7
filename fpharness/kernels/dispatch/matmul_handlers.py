"""The scope's handlers for matmuls and convolutions, and for attention and recurrent layers, which contain matmuls.

A quantized mode quantizes linear layers, LSTMs, and any other matmul that has a weight and can be rewritten as linear
layers. The rest run through torch's own function, with their operands and result rounded to the mode's compute format.
"""

from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.context import note_high_precision_matmul
from fpharness.kernels.dispatch.contraction import as_linear_layers, grouped_linear
from fpharness.kernels.dispatch.dtype_handlers import autocasting, fp32_only, has_mixed_dtypes, in_fp32
from fpharness.kernels.dispatch.kinds import name_of
from fpharness.kernels.dispatch.lineage import is_weight
from fpharness.kernels.dispatch.masks import fit_masks_to_fp16
from fpharness.kernels.dispatch.recurrent import run_stack
from fpharness.kernels.dispatch.scope import Args, Handler, Kwargs, Scope, as_written, call_in_scope, mode_for
from fpharness.kernels.matmul import Matmul, fp32_on_cpu_matmul, linear
from fpharness.kernels.ops.lstm import lstm_cell, lstm_stack
from fpharness.kernels.ops.multi_head_attention import fused_attention_with_dropout
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import floats_in
from fpharness.numerics.rounding import dtype_of

_MASK_ARGUMENTS = ("attn_mask", "key_padding_mask")


def _native_call_suffices(scope: Scope, operands: list[Tensor]) -> bool:
    """Return True if a GPU's own matmul already gives the mode's result, so that a handler would only add overhead."""
    mode = scope.mode
    if mode is None or mode.operands or not operands or operands[0].is_cpu or torch.compiler.is_compiling():
        return False
    dtype = dtype_of(mode.compute)
    others = {operand.dtype for operand in operands} - {dtype}
    if not autocasting(operands):
        return not others
    return mode.autocast and torch.get_autocast_dtype(operands[0].device.type) == dtype and others <= {torch.float32}


def _linear(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not kwargs and _native_call_suffices(scope, floats_in(args)):
        return func(*args)
    named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
    operands = [named[name] for name in ("input", "weight", "bias") if named.get(name) is not None]
    if not all(operand.is_floating_point() for operand in operands):
        return func(*args, **kwargs)
    return linear(named["input"], named["weight"], named.get("bias"), mode_for(scope.mode, operands))


def _unquantized_mode(scope: Scope, operands: list[Tensor]) -> Mode:
    """Return the mode for a matmul that cannot be quantized.

    If that mode is quantized and an operand is a weight, report that the matmul runs in higher precision than planned.
    """
    mode = mode_for(scope.mode, operands)
    if mode.operands is not None and not torch.compiler.is_compiling() and any(map(is_weight, operands)):
        note_high_precision_matmul()
    return mode


def _quantizing_mode(scope: Scope, args: Args, kwargs: Kwargs) -> Mode | None:
    """Return this call's mode if that mode is quantized. Return None otherwise, or if there are keyword arguments."""
    if scope.mode is None or scope.mode.operands is None or kwargs or not (operands := floats_in(args)):
        return None
    return mode if (mode := mode_for(scope.mode, operands)).operands is not None else None


def _lstm_cell(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    mode = mode_for(scope.mode, floats_in((args, kwargs)))
    if kwargs or not (mode.operands or (mode.scaled and args[0].is_cpu)):
        return _fp32_on_cpu(scope, func, args, kwargs)
    with as_written(args[0].device):
        return lstm_cell(args[0], args[1], args[2:], mode)


def _lstm_stack(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    state = next((arg for arg in args if isinstance(arg, list | tuple)), ())
    if not (mode := _quantizing_mode(scope, args, kwargs)) or state[0].shape != state[1].shape:  # proj_size is set
        return _fp32_on_cpu(scope, func, args, kwargs, stack=True)
    with as_written(args[0].device):
        return lstm_stack(args, mode)


def _try_quantized(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    mode = _quantizing_mode(scope, args, {})
    return None if mode is None else as_linear_layers(func, args, kwargs, mode)


def _matmul(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (operands := floats_in((args, kwargs))):
        return func(*args, **kwargs)
    if (result := _try_quantized(scope, func, args, kwargs)) is not None:
        return result
    if any(operand.layout not in (torch.strided, torch.jagged) for operand in operands):
        return _fp32_on_cpu(scope, func, args, kwargs)
    matmul = Matmul(_unquantized_mode(scope, operands), operands[0].device)
    if matmul.dtype == torch.float16 and name_of(func) == "baddbmm" and args:  # args[0] may be an attention mask
        args = fit_masks_to_fp16(args[0]), *args[1:]
    with as_written(operands[0].device):
        return matmul.call_torch(func, args, kwargs)


def _grouped_matmul(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    named = dict(zip(("inputs", "weights", "offs", "bias"), args, strict=False)) | kwargs
    inputs, weights = args[:2]
    matmul = Matmul(mode_for(scope.mode, (inputs, weights)), inputs.device)
    native_on_gpu = matmul.mode.operands is None and not inputs.is_cpu
    experts = (inputs.dim(), weights.dim()) == (2, 3) and named.get("bias") is None
    if native_on_gpu or not experts or torch.compiler.is_compiling():
        return _matmul(scope, func, args, kwargs)
    return grouped_linear(inputs, weights, named["offs"], matmul.mode)


def _attention(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run ``scaled_dot_product_attention``. A CPU computes the scores in FP32, so there the mask is not rounded."""
    named = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
    operands = [named[name] for name in ("query", "key", "value")]
    matmul = fp32_on_cpu_matmul(_unquantized_mode(scope, operands), device := operands[0].device)
    with as_written(device):
        if (fused := fused_attention_with_dropout(matmul, **named)) is not None:
            return fused
        if (mask := named.pop("attn_mask", None)) is not None and mask.is_floating_point():
            dtype = matmul.hardware_dtype
            mask = (fit_masks_to_fp16(mask) if dtype == torch.float16 else mask).to(dtype)
        return matmul.call_torch(partial(func, attn_mask=mask), (), named)


def _fp32_on_cpu(scope: Scope, func: Any, args: Args, kwargs: Kwargs, stack: bool = False) -> Any:
    """Run a recurrent or sparse function, whose half-precision CPU kernel is slow or missing."""
    operands = floats_in((args, kwargs))
    matmul = fp32_on_cpu_matmul(_unquantized_mode(scope, operands), operands[0].device)
    with as_written(operands[0].device):
        if stack and matmul.mode.half and not kwargs:
            return run_stack(func, args, matmul)
        return matmul.call_torch(func, args, kwargs)


def _promoting_matmul(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a matmul such as ``tensordot``, whose operands autocast promotes instead of casting to half precision."""
    operands = floats_in((args, kwargs))
    if not autocasting(operands):
        return _matmul(scope, func, args, kwargs)
    if (result := _try_quantized(scope, func, args, kwargs)) is not None:
        return result
    _unquantized_mode(scope, operands)  # called only to report the matmul
    with as_written(operands[0].device):  # with autocast off, the matmul keeps its operands' dtype
        return (in_fp32 if has_mixed_dtypes(operands) else _matmul)(scope, func, args, kwargs)


def _sparse_matmul(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a sparse matmul. It is on none of autocast's lists, so under autocast it stays in FP32."""
    stays_in_fp32 = autocasting(floats_in((args, kwargs))) and _quantizing_mode(scope, args, {}) is None
    return (fp32_only if stays_in_fp32 else _fp32_on_cpu)(scope, func, args, kwargs)


def _linear_and_loss(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run the matmul and the loss separately. torch's chunked version would hide the matmul from the scope."""
    return call_in_scope(scope, func, args, kwargs | {"options": None})


# The scope must see the matmuls and the softmax inside multi_head_attention_forward. This copy of the function skips
# the check for function modes, so it can run with the scope on. call_in_scope does the same, but cannot be compiled.
_attention_without_dispatch = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda operands: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def _multi_head_attention(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    masks = floats_in([kwargs.get(name) for name in _MASK_ARGUMENTS])
    must_fit_masks = any(mask.dtype != torch.float16 for mask in masks) and scope.mode and scope.mode.scaled
    if _native_call_suffices(scope, floats_in((args, kwargs))) and not must_fit_masks:
        return func(*args, **kwargs)
    with scope:
        return _attention_without_dispatch(*args, **kwargs)


MATMUL_HANDLERS: dict[str, Handler] = {
    "linear": _linear,
    "matmul": _matmul,
    "grouped matmul": _grouped_matmul,
    "lstm cell": _lstm_cell,
    "lstm stack": _lstm_stack,
    "attention": _attention,
    "recurrent cell": _fp32_on_cpu,
    "recurrent stack": partial(_fp32_on_cpu, stack=True),
    "multi-head attention": _multi_head_attention,
    "promoting matmul": _promoting_matmul,
    "sparse matmul": _sparse_matmul,
    "linear and loss": _linear_and_loss,
}
