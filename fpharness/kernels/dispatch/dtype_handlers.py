"""The scope's handlers for functions other than matmuls. Each one chooses the dtype in which its functions run."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.dispatch.kinds import name_of
from fpharness.kernels.dispatch.masks import fit_masks_to_fp16, overflows_fp16
from fpharness.kernels.dispatch.scope import Args, Handler, Kwargs, Scope, as_written, call_in_scope, mode_for
from fpharness.kernels.matmul import Matmul
from fpharness.kernels.ops.dropout import fast_torch_dropout
from fpharness.kernels.ops.embedding import look_up
from fpharness.numerics.nested import floats_in, map_floats
from fpharness.numerics.tensors import HALF_TYPES, upcast
from fpharness.torch_compat import is_view

_MOST_ROWS_IN_HALF = 512  # a BF16 sum over 512 rows is off by 1%, and one over 8,192 rows by 87%


def autocasting(operands: list[Tensor]) -> bool:
    return len(operands) > 0 and torch.is_autocast_enabled(operands[0].device.type)


def has_mixed_dtypes(operands: list[Tensor]) -> bool:
    return len({operand.dtype for operand in operands}) > 1


def in_fp32(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("dtype") is not None:  # the caller has chosen the dtype
        return func(*args, **kwargs)
    return func(*map_floats(upcast, args), **map_floats(upcast, kwargs))


def _fp32_under_autocast(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run in FP32 under autocast, or if the operands have mixed dtypes. Otherwise keep the operands' dtype."""
    if kwargs.get("dtype") == torch.float32 and name_of(func) == "cumprod":
        args = map_floats(upcast, args)  # torch 2.11 cannot differentiate cumprod's own cast
    operands = floats_in((args, kwargs))
    if autocasting(operands) or has_mixed_dtypes([operand for operand in operands if operand.dim()]):
        return in_fp32(scope, func, args, kwargs)
    return func(*args, **kwargs)


def fp32_only(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run in FP32 with autocast off, since autocast would cast the matmuls inside the function."""
    if not (operands := floats_in((args, kwargs))):
        return func(*args, **kwargs)
    with as_written(operands[0].device):
        return func(*map_floats(upcast, args), **map_floats(upcast, kwargs))


def _norm(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a norm. The nuclear and spectral norms of a matrix need an SVD, which has no half-precision kernel."""
    named = dict(zip(("input", "ord", "dim"), args, strict=False)) | kwargs
    order, dims, name = named.get("ord", named.get("p")), named.get("dim"), name_of(func)
    by_svd = order == "nuc"
    if name.startswith("linalg_") and order in (2, -2):
        dims = range(floats_in((args, kwargs))[0].dim()) if dims is None else dims
        by_svd = "matrix" in name or (not isinstance(dims, int) and len(dims) == 2)
    return (fp32_only if by_svd else _fp32_under_autocast)(scope, func, args, kwargs)


def _sum(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    sums_all = len(args) == 1 and not kwargs  # such a sum easily overflows FP16, so it always runs in FP32
    return (in_fp32 if sums_all else _fp32_under_autocast)(scope, func, args, kwargs)


def _norm_layer(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a normalization layer.

    A layer with half-precision weights reads an FP32 input without rounding it, and rounds only its output.
    """
    operands = floats_in((args, kwargs))
    # torch's CPU kernel sums the weight's gradient in the input's dtype, but a GPU sums it in FP32.
    has_weight = name_of(func) == "layer_norm" and len(operands) > 1
    in_half = has_weight and not (autocasting(operands) or has_mixed_dtypes(operands))
    if in_half and torch.is_grad_enabled() and operands[0].numel() > _MOST_ROWS_IN_HALF * operands[1].numel():
        return _keep_dtype(scope, func, args, kwargs)
    outputs = _fp32_under_autocast(scope, func, args, kwargs)
    if autocasting(operands) or not has_mixed_dtypes(operands):
        return outputs
    return Matmul(mode_for(scope.mode, operands), outputs.device).result(outputs)


def _promoting(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    operands = floats_in((args, kwargs))
    if not any(operand.dtype in HALF_TYPES for operand in operands):
        return func(*args, **kwargs)
    with as_written(operands[0].device):
        return in_fp32(scope, func, args, kwargs) if has_mixed_dtypes(operands) else func(*args, **kwargs)


def _keep_dtype(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Return a result in the input's dtype, as a GPU does.

    A CPU may have no half-precision kernel for the function, so there it runs in FP32 and the result is rounded.
    """
    operands = floats_in((args, kwargs))
    if not operands or not operands[0].is_cpu or operands[0].dtype not in HALF_TYPES:
        return func(*args, **kwargs)
    return map_floats(lambda tensor: tensor.to(operands[0].dtype), in_fp32(scope, func, args, kwargs))


def _grid_sampling(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Sample in FP32 on a CPU, because torch's kernel there computes the coordinates in half precision."""
    with as_written((operands := floats_in((args, kwargs)))[0].device):
        return (in_fp32 if has_mixed_dtypes(operands) else _keep_dtype)(scope, func, args, kwargs)


def _running_statistics(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Upcast the weight and bias of a batch norm, because torch needs them to match the FP32 running statistics."""
    if not has_mixed_dtypes(floats_in((args, kwargs))):
        return func(*args, **kwargs)
    return func(*args[:1], *map_floats(upcast, args[1:]), **map_floats(upcast, kwargs))


def _softmax_gradient(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run softmax's backward operator, which models such as DeBERTa call directly. ``args[3]`` is the result dtype."""
    return fp32_only(scope, func, (*args[:3], torch.float32), kwargs).to(args[3])


def _fill(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Fill an FP16 tensor, or add to it in place, with a value that may be a mask beyond FP16's range.

    If the call is out of place and the value is a Python number beyond that range, the call runs in FP32. In any other
    call, the mask is moved into FP16's range.
    """
    operands, name = [operand for operand in floats_in(args) if operand.dim()], name_of(func)
    if not operands or operands[0].dtype != torch.float16 or (name == "where" and has_mixed_dtypes(operands)):
        return func(*args, **kwargs)
    if not name.endswith("_") and any(map(overflows_fp16, [*args, *kwargs.values()])):
        return in_fp32(scope, func, args, kwargs)
    fit = partial(fit_masks_to_fp16, sign=-1 if "sub" in name else 1)
    kwargs = {key: fit(value) if key in ("value", "other") else value for key, value in kwargs.items()}
    return func(args[0], *map(fit, args[1:]), **kwargs)


def _arithmetic(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run in FP32 if a constant is complex, or is beyond FP16's range, as in ``(1 - mask) * -1e9``."""
    needs_fp32 = any(map(overflows_fp16, args)) or complex in map(type, args)
    return in_fp32(scope, func, args, kwargs) if needs_fp32 else func(*args, **kwargs)


def _write(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Cast the operands of an in-place write to the dtype of the tensor that is written to."""
    if args and args[0].dtype == torch.float16:
        args = *args[:2], *map(fit_masks_to_fp16, args[2:])
    if args and args[0].is_floating_point():
        args, kwargs = map_floats(lambda tensor: tensor.to(args[0].dtype), (args, kwargs))
    return func(*args, **kwargs)


def _add_in_place(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Turn a half-precision ``x`` into an FP32 tensor when an FP32 ``y`` is added to it, as in a residual ``x += y``.

    ``x`` stays the same Python object, so every reference to it sees the sum and any later in-place change. It keeps
    its dtype if it shares its memory with a view, or if the code is compiled.
    """
    total, other = args[0], args[1] if len(args) > 1 else None
    adds_fp32 = isinstance(other, Tensor) and other.dtype == torch.float32 and other.dim() > 0
    if total.dtype not in HALF_TYPES or not adds_fp32 or torch.compiler.is_compiling() or is_view(total):
        return _fill(scope, func, args, kwargs)
    fp32_sum = torch.add(*args, **kwargs)
    func(*args, **kwargs)
    with suppress(RuntimeError):  # torch refuses to swap while a view of total exists
        torch.utils.swap_tensors(total, fp32_sum)
    return total


def _embedding(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Look up embeddings so that a CPU sums the gradients of a repeated token in FP32, as a GPU does."""
    if len(args) < 2 or not (args[1].requires_grad and args[1].is_cpu and torch.is_grad_enabled()):
        return func(*args, **kwargs)
    options = dict(zip(("padding_idx", "max_norm", "norm_type", "scale", "sparse"), args[2:], strict=False)) | kwargs
    if options.get("sparse") or options.get("max_norm"):
        return func(*args, **kwargs)
    plain = options.get("padding_idx") is None and not (options.get("scale") or options.get("scale_grad_by_freq"))
    if plain and args[1].dtype in HALF_TYPES and fusable(args[1]) and not args[0].is_nested:
        return look_up(args[0], args[1])
    return func(args[0], upcast(args[1]), *args[2:], **kwargs).to(args[1].dtype)


def _embedding_bag(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Cast ``per_sample_weights`` to the dtype of the embedding table."""
    table = floats_in((args, kwargs))[0]
    args, kwargs = map_floats(lambda tensor: tensor.to(table.dtype), (args, kwargs))
    return func(*args, **kwargs)


def _dropout(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    plain = len(args) == 1 and kwargs.get("training") and not kwargs.get("inplace") and type(kwargs.get("p")) is float
    dropped = fast_torch_dropout(args[0], kwargs["p"]) if plain else None
    return func(*args, **kwargs) if dropped is None else dropped


def _interpolate(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    is_pooling = kwargs.get("mode") == "area"
    return (_keep_dtype if is_pooling else _fp32_under_autocast)(scope, func, args, kwargs)


def _compiled_checkpoint(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    def in_scope(*inner_args: Any, **options: Any) -> Any:
        with scope:
            return args[0](*inner_args, **options)

    return func(in_scope, *args[1:], **kwargs)


DTYPE_HANDLERS: dict[str, Handler] = {
    "loss": in_fp32,
    "norm layer": _norm_layer,
    "sum": _sum,
    "interpolation": _interpolate,
    "autocast to fp32": _fp32_under_autocast,
    "promoting": _promoting,
    "unlisted": _keep_dtype,
    "join": _promoting,
    "fp32 only": fp32_only,
    "one dtype": _promoting,
    "write": _write,
    "embedding": _embedding,
    "embedding bag": _embedding_bag,
    "dropout": _dropout,
    "backward": call_in_scope,  # the model's own code may recompute a part of a layer in the backward pass
    "norm": _norm,
    "grid sampling": _grid_sampling,
    "running statistics": _running_statistics,
    "softmax gradient": _softmax_gradient,
    "compiled checkpoint": _compiled_checkpoint,
}
FP16_MASK_HANDLERS: dict[str, Handler] = {"fill": _fill, "add in place": _fill, "arithmetic": _arithmetic}
MIXED_MODEL_HANDLERS: dict[str, Handler] = {"add in place": _add_in_place}
# An FP32 layer may contain a half-precision module. The first arithmetic on that module's output upcasts it.
FP32_LAYER_HANDLERS: dict[str, Handler] = dict.fromkeys(
    ("arithmetic", "autocast to fp32", "norm", "sum", "norm layer"), in_fp32
)
