"""Making anyone's torch code compute in a mode: the rule for each kind of function, and the block that applies them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpharness.kernels.cpu.target import fusable
from fpharness.kernels.embedding import look_up
from fpharness.kernels.lstm import lstm_stack, narrow_cell
from fpharness.kernels.product import Product, compound_product, linear
from fpharness.kernels.recurrent import run_stack
from fpharness.kernels.scope import Rule, Scope, as_written, mode_for, only
from fpharness.kernels.surroundings import note_wide_product
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import floats_in, map_floats
from fpharness.numerics.tensors import HALF_TYPES, widen

Args = Sequence[Any]
Kwargs = dict[str, Any]


def _autocasting(operands: list[Tensor]) -> bool:
    return bool(operands) and torch.is_autocast_enabled(operands[0].device.type)


def _mixed(operands: list[Tensor]) -> bool:
    return len({operand.dtype for operand in operands}) > 1


def _linear(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
    operands = [given[name] for name in ("input", "weight", "bias") if given.get(name) is not None]
    if not all(operand.is_floating_point() for operand in operands):
        return func(*args, **kwargs)
    return linear(given["input"], given["weight"], given.get("bias"), mode_for(scope.mode, operands))


def _is_weight(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and (isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter))


def _wide_mode(scope: Scope, operands: list[Tensor]) -> Mode:
    """The mode of a product that we cannot narrow."""
    mode = mode_for(scope.mode, operands)
    if mode.operands is not None and not torch.compiler.is_compiling() and any(map(_is_weight, operands)):
        note_wide_product()
    return mode


def _narrow_mode(scope: Scope, args: Args, kwargs: Kwargs) -> Mode | None:
    if scope.mode is None or scope.mode.operands is None or kwargs or not (operands := floats_in(args)):
        return None
    return mode if (mode := mode_for(scope.mode, operands)).operands is not None else None


def _matrix_product(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """``x @ W`` and ``addmm(b, x, W)`` are linear layers written out."""
    if (mode := _narrow_mode(scope, args, kwargs)) and args[-1].dim() == 2 and _is_weight(args[-1]):
        return linear(args[-2], args[-1].T, args[0] if len(args) == 3 else None, mode)
    return _product(scope, func, args, kwargs)


def _lstm_cell(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (mode := _narrow_mode(scope, args, kwargs)):
        return _compound(scope, func, args, kwargs)
    with as_written(args[0].device):
        return narrow_cell(args[0], args[1], args[2:], mode)


def _lstm_stack(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    state = next((arg for arg in args if isinstance(arg, list | tuple)), ())
    if not (mode := _narrow_mode(scope, args, kwargs)) or state[0].shape != state[1].shape:  # it has projections
        return _compound(scope, func, args, kwargs, stack=True)
    with as_written(args[0].device):
        return lstm_stack(args, mode)


def _product(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (operands := floats_in((args, kwargs))):
        return func(*args, **kwargs)
    product = Product(_wide_mode(scope, operands), operands[0].device)
    with as_written(operands[0].device):
        return product.through(func, args, kwargs)


def _compound(scope: Scope, func: Any, args: Args, kwargs: Kwargs, stack: bool = False) -> Any:
    operands = floats_in((args, kwargs))
    product = compound_product(_wide_mode(scope, operands), operands[0].device)
    with as_written(operands[0].device):
        if stack and product.mode.half and not kwargs:
            return run_stack(func, args, product)
        return product.through(func, args, kwargs)


def _promoting_product(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    operands = floats_in((args, kwargs))
    if not _autocasting(operands):
        return _product(scope, func, args, kwargs)
    _wide_mode(scope, operands)
    with as_written(operands[0].device):  # without autocast, a product keeps its operands' type
        return (_in_fp32 if _mixed(operands) else _product)(scope, func, args, kwargs)


def _in_fp32(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("dtype") is not None:  # the caller has chosen
        return func(*args, **kwargs)
    return func(*map_floats(widen, args), **map_floats(widen, kwargs))


def _wide(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    operands = floats_in((args, kwargs))
    if _autocasting(operands) or _mixed([operand for operand in operands if operand.dim()]):
        return _in_fp32(scope, func, args, kwargs)
    return func(*args, **kwargs)


def _sum(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    total = len(args) == 1 and not kwargs  # it soon passes 65,504, so even a half model forms it in FP32
    return (_in_fp32 if total else _wide)(scope, func, args, kwargs)


def _norm_layer(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A half norm takes in FP32 values whole, and rounds only its output."""
    operands, outputs = floats_in((args, kwargs)), _wide(scope, func, args, kwargs)
    if _autocasting(operands) or not _mixed(operands):
        return outputs
    return Product(mode_for(scope.mode, operands), outputs.device).result(outputs)


def _promoting(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    operands = floats_in((args, kwargs))
    if not any(operand.dtype in HALF_TYPES for operand in operands):
        return func(*args, **kwargs)
    with as_written(operands[0].device):
        return _in_fp32(scope, func, args, kwargs) if _mixed(operands) else func(*args, **kwargs)


def _as_given(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Computed in FP32, since a CPU may have no half kernel, and rounded as a GPU's result is."""
    operands = floats_in((args, kwargs))
    if not operands or not operands[0].is_cpu or operands[0].dtype not in HALF_TYPES:
        return func(*args, **kwargs)
    return map_floats(lambda tensor: tensor.to(operands[0].dtype), _in_fp32(scope, func, args, kwargs))


def _write(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and args[0].is_floating_point():
        args, kwargs = map_floats(lambda tensor: tensor.to(args[0].dtype), (args, kwargs))
    return func(*args, **kwargs)


def _add_in_place(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """``x += y`` with a half x and an FP32 y is a residual sum. x is still written, and the name gets the FP32 sum."""
    total, other = args[0], args[1] if len(args) > 1 else None
    if (
        total.dtype not in HALF_TYPES
        or not isinstance(other, Tensor)
        or other.dtype != torch.float32
        or not other.dim()
    ):
        return func(*args, **kwargs)
    wide = torch.add(*args, **kwargs)
    func(*args, **kwargs)
    return wide


def _embedding(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Add up the gradients of a repeated token in FP32, as a GPU does."""
    if len(args) < 2 or not (args[1].requires_grad and args[1].is_cpu and torch.is_grad_enabled()):
        return func(*args, **kwargs)
    options = dict(zip(("padding_idx", "max_norm", "norm_type", "scale", "sparse"), args[2:], strict=False)) | kwargs
    if options.get("sparse") or options.get("max_norm"):
        return func(*args, **kwargs)
    plain = options.get("padding_idx") is None and not (options.get("scale") or options.get("scale_grad_by_freq"))
    if plain and args[1].dtype in HALF_TYPES and fusable(args[1]) and not args[0].is_nested:
        return look_up(args[0], args[1])
    return func(args[0], widen(args[1]), *args[2:], **kwargs).to(args[1].dtype)


def _interpolate(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    return (_as_given if kwargs.get("mode") == "area" else _wide)(scope, func, args, kwargs)  # that is only a pooling


# A scope is switched off inside the calls that it sees, and this one holds products and a softmax. Its twin does not
# announce itself, so the scope can stay on. redispatch_function would do the same, but cannot be compiled.
_unannounced_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda operands: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def _multi_head_attention(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    with scope:
        return _unannounced_attention(*args, **kwargs)


def _backward(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The scope stays on, for the parts of the forward pass that a checkpoint repeats."""
    if not hasattr(torch.overrides, "redispatch_function"):
        return func(*args, **kwargs)
    with scope:
        return torch.overrides.redispatch_function(func, (), tuple(args), kwargs)


_RULES: dict[str, Rule] = {
    "linear": _linear,
    "product": _product,
    "matrix product": _matrix_product,
    "lstm cell": _lstm_cell,
    "lstm stack": _lstm_stack,
    "attention": _compound,
    "recurrent cell": _compound,
    "recurrent stack": partial(_compound, stack=True),
    "multi-head attention": _multi_head_attention,
    "loss": _in_fp32,
    "norm layer": _norm_layer,
    "sum": _sum,
    "interpolation": _interpolate,
    "wide": _wide,
    "promoting product": _promoting_product,
    "promoting": _promoting,
    "unlisted": _as_given,
    "join": _promoting,
    "fourier": _in_fp32,
    "one type": _promoting,
    "write": _write,
    "embedding": _embedding,
    "backward": _backward,
}
_RULES_BESIDE_OTHER_MODES = _RULES | {"add in place": _add_in_place}
# What a half module inside it returns is widened by the first arithmetic that it meets.
_RULES_OF_AN_FP32_LAYER = _RULES_BESIDE_OTHER_MODES | dict.fromkeys(
    ("arithmetic", "wide", "sum", "norm layer"), _in_fp32
)


def scope_for(mode: Mode, mixed: bool) -> Scope | None:
    """``mixed`` says that the model has other modes too. A model that is all FP32 needs no rules."""
    if mixed:
        return Scope(mode, _RULES_BESIDE_OTHER_MODES if mode.half else _RULES_OF_AN_FP32_LAYER)
    return Scope(mode, _RULES) if mode.half else None


@contextmanager
def computing_in(mode: Mode, device: torch.device, mixed: bool = False) -> Iterator[None]:
    """Autocast is on in its modes, so that a model can turn it off, and for the functions that have no half kernel."""
    dtype = getattr(torch, mode.compute.dtype) if mode.autocast else None
    # Cached casts would outlive an update made inside the block.
    with only(scope_for(mode, mixed)), torch.autocast(device.type, dtype, mode.autocast, cache_enabled=False):
        yield


@contextmanager
def recomputing_in(mode: Mode, mixed: bool) -> Iterator[None]:
    """For a backward pass, in which a checkpoint may repeat a part of any layer. It restores autocast by itself."""
    with only(Scope(None, _RULES_BESIDE_OTHER_MODES) if mixed else scope_for(mode, mixed)):
        yield
