"""Making anyone's torch code compute in a mode: the rule for each kind of function, and the block that applies them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.context import context_with, note_wide_product
from fpharness.kernels.counting.counter import active_counter
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.dispatch.contraction import as_linear_layers, grouped_linear
from fpharness.kernels.dispatch.kinds import name_of
from fpharness.kernels.dispatch.lineage import as_inputs, is_weight
from fpharness.kernels.dispatch.masks import any_out_of_range, fitted_to_fp16
from fpharness.kernels.dispatch.recurrent import run_stack
from fpharness.kernels.dispatch.scope import Rule, Scope, as_written, mode_for, only
from fpharness.kernels.ops.dropout import torchs_dropout
from fpharness.kernels.ops.embedding import look_up
from fpharness.kernels.ops.lstm import lstm_cell, lstm_stack
from fpharness.kernels.ops.multi_head_attention import torchs_attention
from fpharness.kernels.product import Product, compound_product, linear
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import floats_in, map_floats
from fpharness.numerics.rounding import dtype_of
from fpharness.numerics.tensors import HALF_TYPES, widen
from fpharness.torch_compat import is_view

Args = Sequence[Any]
Kwargs = dict[str, Any]
_MOST_ROWS_IN_HALF = 512  # that many err by 1% in BF16, and 8,192 by 87%
_MASK_ARGUMENTS = ("attn_mask", "key_padding_mask")


def _autocasting(operands: list[Tensor]) -> bool:
    return len(operands) > 0 and torch.is_autocast_enabled(operands[0].device.type)


def _mixed(operands: list[Tensor]) -> bool:
    return len({operand.dtype for operand in operands}) > 1


def _torch_does_alike(scope: Scope, operands: list[Tensor]) -> bool:
    """Whether a GPU's own products are already the mode's, so that a rule would only cost the host its time."""
    mode = scope.mode
    if mode is None or mode.operands or not operands or operands[0].is_cpu or torch.compiler.is_compiling():
        return False
    dtype = dtype_of(mode.compute)
    others = {operand.dtype for operand in operands} - {dtype}
    if not _autocasting(operands):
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
        note_wide_product()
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
    product = Product(_wide_mode(scope, operands), operands[0].device)
    if product.dtype == torch.float16 and name_of(func) == "baddbmm" and args:  # attention's mask is added so
        args = fitted_to_fp16(args[0]), *args[1:]
    with as_written(operands[0].device):
        return product.through(func, args, kwargs)


def _grouped_product(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("inputs", "weights", "offs", "bias"), args, strict=False)) | kwargs
    inputs, weights = args[:2]
    product = Product(mode_for(scope.mode, (inputs, weights)), inputs.device)
    on_units = product.mode.operands is None and not inputs.is_cpu
    experts = (inputs.dim(), weights.dim()) == (2, 3) and given.get("bias") is None
    if on_units or not experts or torch.compiler.is_compiling():
        return _product(scope, func, args, kwargs)
    return grouped_linear(inputs, weights, given["offs"], product.mode)


def _attention(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A CPU forms the scores in FP32, and adds the mask as it is."""
    given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
    operands = [given[name] for name in ("query", "key", "value")]
    product = compound_product(_wide_mode(scope, operands), device := operands[0].device)
    with as_written(device):
        if (fused := torchs_attention(product, **given)) is not None:
            return fused
        if (mask := given.pop("attn_mask", None)) is not None and mask.is_floating_point():
            mask = (fitted_to_fp16(mask) if product.unit == torch.float16 else mask).to(product.unit)
        return product.through(partial(func, attn_mask=mask), (), given)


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
    if (result := _narrowed(scope, func, args, kwargs)) is not None:
        return result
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


def _fp32_only(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Autocast is off, or it would cast the matmuls inside such a function."""
    if not (operands := floats_in((args, kwargs))):
        return func(*args, **kwargs)
    with as_written(operands[0].device):
        return func(*map_floats(widen, args), **map_floats(widen, kwargs))


def _norm(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A matrix's nuclear and spectral norms take an SVD."""
    given = dict(zip(("input", "ord", "dim"), args, strict=False)) | kwargs
    order, dims, name = given.get("ord", given.get("p")), given.get("dim"), name_of(func)
    by_svd = order == "nuc"
    if name.startswith("linalg_") and order in (2, -2):
        dims = range(floats_in((args, kwargs))[0].dim()) if dims is None else dims
        by_svd = "matrix" in name or (not isinstance(dims, int) and len(dims) == 2)
    return (_fp32_only if by_svd else _wide)(scope, func, args, kwargs)


def _sum(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    total = len(args) == 1 and not kwargs  # it soon passes 65,504, so even a half model forms it in FP32
    return (_in_fp32 if total else _wide)(scope, func, args, kwargs)


def _norm_layer(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A half norm takes in FP32 values whole, and rounds only its output."""
    operands = floats_in((args, kwargs))
    # torch's CPU kernel adds up the weight's gradient in the half type, and a GPU's does so in FP32.
    in_half = name_of(func) == "layer_norm" and len(operands) > 1 and not (_autocasting(operands) or _mixed(operands))
    if in_half and torch.is_grad_enabled() and operands[0].numel() > _MOST_ROWS_IN_HALF * operands[1].numel():
        return _as_given(scope, func, args, kwargs)
    outputs = _wide(scope, func, args, kwargs)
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


def _grid_sampling(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """torch's CPU kernel would work out the coordinates in the half type."""
    with as_written((operands := floats_in((args, kwargs)))[0].device):
        return (_in_fp32 if _mixed(operands) else _as_given)(scope, func, args, kwargs)


def _running_statistics(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The statistics stay in FP32, and torch wants the weight and the bias in their type."""
    if not _mixed(floats_in((args, kwargs))):
        return func(*args, **kwargs)
    return func(*args[:1], *map_floats(widen, args[1:]), **map_floats(widen, kwargs))


def _sparse_product(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """It is on none of autocast's lists."""
    left_alone = _autocasting(floats_in((args, kwargs))) and _narrow_mode(scope, args, {}) is None
    return (_fp32_only if left_alone else _compound)(scope, func, args, kwargs)


def _softmax_gradient(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A model's own softmax calls this, as DeBERTa's does. Its last argument is the type of the result."""
    return _fp32_only(scope, func, (*args[:3], torch.float32), kwargs).to(args[3])


def _linear_and_loss(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Take it apart into its matmul and its loss. torch's chunked version would hide the matmul from the mode."""
    return _with_scope(scope, func, args, kwargs | {"options": None})


def _fill(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """What is put into an FP16 tensor, or added to one in place, may be a mask. A new tensor takes it in FP32."""
    operands, name = [operand for operand in floats_in(args) if operand.dim()], name_of(func)
    if not operands or operands[0].dtype != torch.float16 or (name == "where" and _mixed(operands)):
        return func(*args, **kwargs)
    if not name.endswith("_") and any_out_of_range([*args, *kwargs.values()]):
        return _in_fp32(scope, func, args, kwargs)
    fitted = partial(fitted_to_fp16, sign=-1 if "sub" in name else 1)
    kwargs = {key: fitted(value) if key in ("value", "other") else value for key, value in kwargs.items()}
    return func(args[0], *map(fitted, args[1:]), **kwargs)


def _arithmetic(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """With a constant that FP16 cannot hold, as in ``(1 - mask) * -1e9``, it runs in FP32. So it does with ``1j``."""
    in_fp32 = any_out_of_range(args) or complex in map(type, args)
    return _in_fp32(scope, func, args, kwargs) if in_fp32 else func(*args, **kwargs)


def _write(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and args[0].dtype == torch.float16:
        args = *args[:2], *map(fitted_to_fp16, args[2:])
    if args and args[0].is_floating_point():
        args, kwargs = map_floats(lambda tensor: tensor.to(args[0].dtype), (args, kwargs))
    return func(*args, **kwargs)


def _add_in_place(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make a half ``x`` an FP32 tensor when an FP32 ``y`` is added to it, as in the residual sum ``x += y``.

    It stays the same Python object, so every name for it sees the sum and whatever is done to that in place. A tensor
    that shares its memory with a view cannot change its type, and nor can one in compiled code.
    """
    total, other = args[0], args[1] if len(args) > 1 else None
    widens = total.dtype in HALF_TYPES and isinstance(other, Tensor) and other.dtype == torch.float32 and other.dim()
    if not widens or torch.compiler.is_compiling() or is_view(total):
        return _fill(scope, func, args, kwargs)
    wide = torch.add(*args, **kwargs)
    func(*args, **kwargs)
    with suppress(RuntimeError):  # torch refuses while a view of it is alive
        torch.utils.swap_tensors(total, wide)
    return total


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


def _bag(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The weights of the samples take the table's type."""
    table = floats_in((args, kwargs))[0]
    args, kwargs = map_floats(lambda tensor: tensor.to(table.dtype), (args, kwargs))
    return func(*args, **kwargs)


def _dropout(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    plain = len(args) == 1 and kwargs.get("training") and not kwargs.get("inplace") and type(kwargs.get("p")) is float
    dropped = torchs_dropout(args[0], kwargs["p"]) if plain else None
    return func(*args, **kwargs) if dropped is None else dropped


def _interpolate(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    return (_as_given if kwargs.get("mode") == "area" else _wide)(scope, func, args, kwargs)  # that is only a pooling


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


def _with_scope(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Keep the scope on inside the call. In a backward pass, the model's own code may repeat a part of a layer."""
    if not hasattr(torch.overrides, "redispatch_function"):
        return func(*args, **kwargs)
    with scope:
        return torch.overrides.redispatch_function(func, (), tuple(args), kwargs)


def _compiled_checkpoint(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    def in_scope(*own: Any, **options: Any) -> Any:
        with scope:
            return args[0](*own, **options)

    return func(in_scope, *args[1:], **kwargs)


_RULES: dict[str, Rule] = {
    "linear": _linear,
    "product": _product,
    "grouped product": _grouped_product,
    "lstm cell": _lstm_cell,
    "lstm stack": _lstm_stack,
    "attention": _attention,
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
    "fp32 only": _fp32_only,
    "one type": _promoting,
    "write": _write,
    "embedding": _embedding,
    "bag": _bag,
    "dropout": _dropout,
    "backward": _with_scope,
    "norm": _norm,
    "grid sampling": _grid_sampling,
    "running statistics": _running_statistics,
    "sparse product": _sparse_product,
    "linear and loss": _linear_and_loss,
    "softmax gradient": _softmax_gradient,
    "compiled checkpoint": _compiled_checkpoint,
}
_MASK_RULES: dict[str, Rule] = {"fill": _fill, "add in place": _fill, "arithmetic": _arithmetic}
_BESIDE_OTHER_MODES: dict[str, Rule] = {"add in place": _add_in_place}
# What a half module inside it returns is widened by the first arithmetic that it meets.
_IN_AN_FP32_LAYER: dict[str, Rule] = dict.fromkeys(("arithmetic", "wide", "norm", "sum", "norm layer"), _in_fp32)


def _rules_for(mode: Mode, mixed: bool) -> dict[str, Rule]:
    if mode.cast:  # every operator runs as torch has it
        return {}
    rules = _RULES | _MASK_RULES if mode.scaled else _RULES
    rules = rules | _BESIDE_OTHER_MODES if mixed else rules
    return rules if mode.half else rules | _IN_AN_FP32_LAYER


@contextmanager
def computing_in(mode: Mode, device: torch.device, mixed: bool = False, inputs: Any = ()) -> Iterator[None]:
    """``mixed`` says that the model has other modes too. A model that is all FP32 needs no rules.

    Autocast is on in its modes, so that a model can turn it off, and for the functions that have no half kernel.
    """
    followed = [t for t in floats_in(inputs) if mode.operands or (mode.half_weights and t.dtype == torch.float32)]
    scope = Scope(mode, _rules_for(mode, mixed), followed) if mode.half or mixed else None
    dtype = getattr(torch, mode.compute.dtype) if mode.autocast else None
    # Cached casts would outlive an update made inside the block.
    autocast = torch.autocast(device.type, dtype, mode.autocast, cache_enabled=False)
    with as_inputs(followed), only(scope), autocast, context_with(planned=mode) if active_counter() else nullcontext():
        yield


@contextmanager
def recomputing_in(mode: Mode, mixed: bool) -> Iterator[None]:
    """For a backward pass, in which the model's own code may repeat a part of any layer, and restores autocast."""
    scope = Scope(None, _RULES | _BESIDE_OTHER_MODES) if mixed else Scope(mode, _rules_for(mode, mixed))
    with only(scope if mode.half or mixed else None):
        yield
