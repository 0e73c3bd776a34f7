"""The rules for functions that multiply no matrices: in which type each of them runs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.dispatch.kinds import name_of
from fpharness.kernels.dispatch.masks import any_out_of_range, fitted_to_fp16
from fpharness.kernels.dispatch.scope import Handler, Scope, as_written, mode_for
from fpharness.kernels.matmul import Matmul
from fpharness.kernels.ops.dropout import torchs_dropout
from fpharness.kernels.ops.embedding import look_up
from fpharness.numerics.nested import floats_in, map_floats
from fpharness.numerics.tensors import HALF_TYPES, upcast
from fpharness.torch_compat import is_view

Args = Sequence[Any]
Kwargs = dict[str, Any]
_MOST_ROWS_IN_HALF = 512  # that many err by 1% in BF16, and 8,192 by 87%


def autocasting(operands: list[Tensor]) -> bool:
    return len(operands) > 0 and torch.is_autocast_enabled(operands[0].device.type)


def of_mixed_types(operands: list[Tensor]) -> bool:
    return len({operand.dtype for operand in operands}) > 1


def in_fp32(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("dtype") is not None:  # the caller has chosen
        return func(*args, **kwargs)
    return func(*map_floats(upcast, args), **map_floats(upcast, kwargs))


def _wide(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("dtype") == torch.float32 and name_of(func) == "cumprod":  # torch 2.11 cannot differentiate that cast
        args = map_floats(upcast, args)
    operands = floats_in((args, kwargs))
    if autocasting(operands) or of_mixed_types([operand for operand in operands if operand.dim()]):
        return in_fp32(scope, func, args, kwargs)
    return func(*args, **kwargs)


def fp32_only(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Autocast is off, or it would cast the matmuls inside such a function."""
    if not (operands := floats_in((args, kwargs))):
        return func(*args, **kwargs)
    with as_written(operands[0].device):
        return func(*map_floats(upcast, args), **map_floats(upcast, kwargs))


def _norm(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A matrix's nuclear and spectral norms take an SVD."""
    given = dict(zip(("input", "ord", "dim"), args, strict=False)) | kwargs
    order, dims, name = given.get("ord", given.get("p")), given.get("dim"), name_of(func)
    by_svd = order == "nuc"
    if name.startswith("linalg_") and order in (2, -2):
        dims = range(floats_in((args, kwargs))[0].dim()) if dims is None else dims
        by_svd = "matrix" in name or (not isinstance(dims, int) and len(dims) == 2)
    return (fp32_only if by_svd else _wide)(scope, func, args, kwargs)


def _sum(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    total = len(args) == 1 and not kwargs  # it soon passes 65,504, so even a half model forms it in FP32
    return (in_fp32 if total else _wide)(scope, func, args, kwargs)


def _norm_layer(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A half norm takes in FP32 values whole, and rounds only its output."""
    operands = floats_in((args, kwargs))
    # torch's CPU kernel adds up the weight's gradient in the half type, and a GPU's does so in FP32.
    in_half = (
        name_of(func) == "layer_norm" and len(operands) > 1 and not (autocasting(operands) or of_mixed_types(operands))
    )
    if in_half and torch.is_grad_enabled() and operands[0].numel() > _MOST_ROWS_IN_HALF * operands[1].numel():
        return _as_given(scope, func, args, kwargs)
    outputs = _wide(scope, func, args, kwargs)
    if autocasting(operands) or not of_mixed_types(operands):
        return outputs
    return Matmul(mode_for(scope.mode, operands), outputs.device).result(outputs)


def _promoting(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    operands = floats_in((args, kwargs))
    if not any(operand.dtype in HALF_TYPES for operand in operands):
        return func(*args, **kwargs)
    with as_written(operands[0].device):
        return in_fp32(scope, func, args, kwargs) if of_mixed_types(operands) else func(*args, **kwargs)


def _as_given(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Computed in FP32, since a CPU may have no half kernel, and rounded as a GPU's result is."""
    operands = floats_in((args, kwargs))
    if not operands or not operands[0].is_cpu or operands[0].dtype not in HALF_TYPES:
        return func(*args, **kwargs)
    return map_floats(lambda tensor: tensor.to(operands[0].dtype), in_fp32(scope, func, args, kwargs))


def _grid_sampling(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """torch's CPU kernel would work out the coordinates in the half type."""
    with as_written((operands := floats_in((args, kwargs)))[0].device):
        return (in_fp32 if of_mixed_types(operands) else _as_given)(scope, func, args, kwargs)


def _running_statistics(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The statistics stay in FP32, and torch wants the weight and the bias in their type."""
    if not of_mixed_types(floats_in((args, kwargs))):
        return func(*args, **kwargs)
    return func(*args[:1], *map_floats(upcast, args[1:]), **map_floats(upcast, kwargs))


def _softmax_gradient(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A model's own softmax calls this, as DeBERTa's does. Its last argument is the type of the result."""
    return fp32_only(scope, func, (*args[:3], torch.float32), kwargs).to(args[3])


def _fill(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """What is put into an FP16 tensor, or added to one in place, may be a mask. A new tensor takes it in FP32."""
    operands, name = [operand for operand in floats_in(args) if operand.dim()], name_of(func)
    if not operands or operands[0].dtype != torch.float16 or (name == "where" and of_mixed_types(operands)):
        return func(*args, **kwargs)
    if not name.endswith("_") and any_out_of_range([*args, *kwargs.values()]):
        return in_fp32(scope, func, args, kwargs)
    fitted = partial(fitted_to_fp16, sign=-1 if "sub" in name else 1)
    kwargs = {key: fitted(value) if key in ("value", "other") else value for key, value in kwargs.items()}
    return func(args[0], *map(fitted, args[1:]), **kwargs)


def _arithmetic(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """With a constant that FP16 cannot hold, as in ``(1 - mask) * -1e9``, it runs in FP32. So it does with ``1j``."""
    too_wide = any_out_of_range(args) or complex in map(type, args)
    return in_fp32(scope, func, args, kwargs) if too_wide else func(*args, **kwargs)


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
    return func(args[0], upcast(args[1]), *args[2:], **kwargs).to(args[1].dtype)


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


def with_scope(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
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


TYPE_RULES: dict[str, Handler] = {
    "loss": in_fp32,
    "norm layer": _norm_layer,
    "sum": _sum,
    "interpolation": _interpolate,
    "wide": _wide,
    "promoting": _promoting,
    "unlisted": _as_given,
    "join": _promoting,
    "fp32 only": fp32_only,
    "one type": _promoting,
    "write": _write,
    "embedding": _embedding,
    "bag": _bag,
    "dropout": _dropout,
    "backward": with_scope,
    "norm": _norm,
    "grid sampling": _grid_sampling,
    "running statistics": _running_statistics,
    "softmax gradient": _softmax_gradient,
    "compiled checkpoint": _compiled_checkpoint,
}
MASK_RULES: dict[str, Handler] = {"fill": _fill, "add in place": _fill, "arithmetic": _arithmetic}
BESIDE_OTHER_MODES: dict[str, Handler] = {"add in place": _add_in_place}
# What a half module inside it returns is widened by the first arithmetic that it meets.
IN_AN_FP32_LAYER: dict[str, Handler] = dict.fromkeys(("arithmetic", "wide", "norm", "sum", "norm layer"), in_fp32)
