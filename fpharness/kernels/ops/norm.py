"""Layer normalization, with a fused kernel on the CPU."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.cpu import norm as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.derivatives import needs_reference, reference_gradients
from fpharness.kernels.dispatch.scope import as_written, through_the_scope
from fpharness.torch_compat import without_function_modes


def _reference(values: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalize with basic operations, since ``F.layer_norm``'s double backward fails on autograd's ZeroTensor."""
    centered = values - values.mean(-1, keepdim=True)
    return centered * (centered.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        outputs, moments = kernel.forward(values, weight, bias, eps)
        ctx.save_for_backward(moments, values, weight, bias)
        ctx.eps = eps
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        moments, values, weight, bias = ctx.saved_tensors
        with as_written(values.device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (values, weight, bias, ctx.eps), grad_outputs)
            return *kernel.backward(grad_outputs[0], moments, values, weight), None


def layer_norm(values: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalize over the last axis. The result has the weight's dtype, as in any wrapped model's LayerNorm."""
    if fusable(values, weight, bias):
        with without_function_modes():  # as_written would also turn off autocast, which is slower and not needed
            if values.shape[-1:] == weight.shape == bias.shape:
                if torch.is_grad_enabled():
                    return _LayerNorm.apply(values.contiguous(), weight, bias, float(eps))
                return kernel.forward(values, weight, bias, float(eps))[0]
    with through_the_scope() if values.is_cpu else nullcontext():
        return F.layer_norm(values, weight.shape, weight, bias, eps)
