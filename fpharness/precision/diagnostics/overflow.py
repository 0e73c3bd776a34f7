"""Finding FP16 overflows that the model hides.

Some models clamp their activations. An infinity then never reaches the loss, so no batch is skipped, although the
result is wrong. During some forward passes, a ``TorchFunctionMode`` therefore checks the result of each operator that
can make values grow. It does not see inside compiled code, or the backward pass.
"""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fpharness.errors import abridge
from fpharness.kernels.backends import cpu_gemm
from fpharness.kernels.dispatch.compiling import traceable
from fpharness.kernels.dispatch.kinds import kind_of
from fpharness.kernels.dispatch.masks import MASK
from fpharness.numerics.formats import FLOAT16
from fpharness.numerics.nested import floats_in
from fpharness.numerics.plans import pattern_for
from fpharness.numerics.tensors import device_of
from fpharness.precision.notices import MODEL, notices, running_module, warn
from fpharness.torch_compat import functorch_is_active, traced_only_inline

# We watch the first FIRST_WATCHED updates, and then one in every WATCH_EVERY. A GPU is watched less often, because each
# check makes it synchronize.
FIRST_WATCHED, WATCH_EVERY = 10, {"cpu": 10, "cuda": 100}
# A half-precision value below -_HALF_MASK is assumed to be an attention mask.
_HALF_MASK = 4e4
_GROWING_KINDS = ("linear", "matmul", "promoting matmul", "sum", "add in place")
_GROWING = ("to", "half", "type_as", "add", "sub", "mul", "mul_", "exp", "pow", "square", "__rsub__", "__pow__")
# These functions are constant for inputs beyond ±20, even in FP32.
_SATURATING, _SATURATED = ("tanh", "sigmoid", "erf"), 20


@contextmanager
def overflows_named(subject: str) -> Iterator[None]:
    """Prefix each overflow warning with ``subject``, for when several models run in one process."""

    def name(record: logging.LogRecord) -> bool:
        if getattr(record, "kind", None) == "overflow":
            record.msg, record.args = f"{subject}: {record.getMessage()}", ()
        return True

    notices.addFilter(name)
    try:
        yield
    finally:
        notices.removeFilter(name)


def _range(tensor: Tensor) -> list[float]:
    return torch.stack([end.float() for end in tensor.detach().aminmax()]).tolist()


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


class _Overflow(NamedTuple):
    """An FP16 tensor that holds an infinity in place of a finite value."""

    tensor: Tensor
    module: str
    least: float = FLOAT16.largest  # a lower bound on the true value's magnitude


class OverflowWatch(TorchFunctionMode):
    """Records the modules in which finite operands gave an infinite FP16 result.

    It runs below the ``TorchFunctionMode`` that applies the precision, so it sees each call after the casts. Some
    overflows are harmless: the cube in GPT-2's GELU only feeds a tanh, which would saturate anyway. So when a power or
    an elementwise product overflows, we track where its result goes.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._harmful = model, list[str]()
        self._overflows: dict[int, _Overflow] = {}  # by the id of the tensor
        self._followed: set[int] = set()  # the ids of the overflowed tensors that a later operator has used

    @property
    def modules(self) -> list[str]:
        unfollowed = (each.module for key, each in self._overflows.items() if key not in self._followed)
        return list(dict.fromkeys([*self._harmful, *unfollowed]))

    @traced_only_inline
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return traceable(func)(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if self._overflows and floats_in(result):
            self._follow(getattr(func, "__name__", "").strip("_"), args, kwargs, result)
        if _is_dense(result) and result.dtype == torch.float16 and result.numel():
            kind = "matmul" if func is cpu_gemm.matmul else kind_of(func)
            growing = kind in _GROWING_KINDS or getattr(func, "__name__", "") in _GROWING
            readable = not result.is_meta and not functorch_is_active()
            if growing and readable and self._overflowed(result, args, "matmul" in kind or kind == "linear"):
                if func.__name__.strip("_") in ("pow", "square", "mul"):
                    self._overflows[id(result)] = _Overflow(result, running_module(self._model))
                else:
                    self._harmful.append(running_module(self._model))
        return result

    def _follow(self, name: str, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        """Decide whether this operator makes an earlier overflow harmless, passes it on, or gives a wrong result."""
        for overflow in filter(None, (self._overflows.get(id(each)) for each in floats_in((args, kwargs)))):
            self._followed.add(id(overflow.tensor))
            others, least = [arg for arg in args if arg is not overflow.tensor], 0.0
            if name in _SATURATING:
                continue
            if len(others) == 1 and not kwargs and name in ("mul", "rmul") and isinstance(others[0], int | float):
                least = overflow.least * abs(others[0])
            elif len(others) == 1 and not kwargs and name in ("add", "radd") and isinstance(others[0], Tensor):
                least = overflow.least - max(map(abs, _range(others[0])))
            if least > _SATURATED and result is not overflow.tensor:
                self._overflows[id(result)] = _Overflow(result, overflow.module, least)
            else:
                self._harmful.append(overflow.module)

    @staticmethod
    def _overflowed(result: Tensor, args: Sequence[Any], is_matmul: bool) -> bool:
        low, high = _range(result)
        if -math.inf < low and high < math.inf:
            return False
        operands = [tensor for tensor in floats_in(args) if tensor is not result and tensor.numel()]
        numbers = [abs(arg) for arg in args if isinstance(arg, int | float)]
        ranges = [_range(tensor) for tensor in operands]
        if not (operands or numbers) or not all(map(math.isfinite, [*numbers, *(e for ends in ranges for e in ends)])):
            return False  # an operand was infinite already
        if high == math.inf or is_matmul:
            return True
        masked = (  # adding an attention mask may give -inf on purpose
            lowest < (-_HALF_MASK if t.element_size() < 4 else MASK)
            for t, (lowest, _) in zip(operands, ranges, strict=True)
        )
        return low == -math.inf and result is not args[0] and not any(masked) and max(numbers, default=0) < _HALF_MASK


class HiddenOverflows:
    """Watches the first updates and some later ones. Warns once for each module that overflows without a skip."""

    def __init__(self, model: nn.Module, enabled: bool) -> None:
        self._model, self._enabled = model, enabled
        self._updates, self._warned = 0, set[str]()
        self._watch: OverflowWatch | None = None

    def watching(self) -> AbstractContextManager[Any]:
        every = WATCH_EVERY.get(device_of(self._model).type, WATCH_EVERY["cuda"])
        due = self._updates < FIRST_WATCHED or not self._updates % every
        if not (self._enabled and due and torch.is_grad_enabled()) or torch.jit.is_tracing():
            return nullcontext()
        self._watch = self._watch or OverflowWatch(self._model)
        return self._watch

    @contextmanager
    def paused(self) -> Iterator[None]:
        enabled, self._enabled = self._enabled, False
        try:
            yield
        finally:
            self._enabled = enabled

    def end_attempt(self, applied: bool) -> None:
        watch, self._watch, self._updates = self._watch, None, self._updates + applied
        if applied and watch and (names := [name for name in watch.modules if name not in self._warned]):
            self._warned.update(names)
            layers = {pattern_for(name): "fp32" for name in names if name != MODEL}
            remedy = f"Use bf16, or layers={json.dumps(layers)}" if layers else "Use bf16"
            warn(
                f"A value overflows FP16 in {abridge(names)}, and the model hides it, so no batch is skipped and the "
                f"results may be wrong. {remedy}; wrapper.diagnose(closure) finds every layer that needs FP32.",
                kind="overflow",
            )
