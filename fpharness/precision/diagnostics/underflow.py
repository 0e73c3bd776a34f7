"""Detecting a whole FP16 tensor that underflows to zero. A histogram cannot tell that from a true zero gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.dispatch.passive import PassiveMode
from fpharness.numerics.tensors import upcast
from fpharness.torch_compat import without_function_modes

_SHRINKING = {
    *("_to_copy", "mul", "div", "mm", "bmm", "exp", "sigmoid"),
    *("sigmoid_backward", "tanh_backward", "gelu_backward", "silu_backward", "_softmax_backward_data"),
}


def _in_fp32(value: Any) -> Any:
    return upcast(value) if isinstance(value, Tensor) else torch.float32 if value is torch.float16 else value


class UnderflowWatch(PassiveMode):
    """Repeats in FP32 each operator whose FP16 result is all zero. If that result is not zero, it sets ``seen``."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        if not self.seen and type(result) is Tensor and func.__name__.partition(".")[0] in _SHRINKING:
            with without_function_modes():
                dense = result.layout == torch.strided and not (result.is_nested or result.is_meta or "out" in kwargs)
                if result.dtype == torch.float16 and dense and not result.any():
                    self.seen = bool(func(*map(_in_fp32, args), **{k: _in_fp32(v) for k, v in kwargs.items()}).any())
        return result
