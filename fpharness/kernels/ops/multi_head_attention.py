"""The Transformer's attention. Its softmax is in FP32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fpharness.kernels.backends.hardware import is_accelerator
from fpharness.kernels.cpu import attention as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.derivatives import needs_reference, reference_gradients
from fpharness.kernels.dispatch.scope import as_written, by_the_rules, current_mode, mode_for
from fpharness.kernels.product import Product

# cuDNN's, which Hopper prefers, builds a graph for each of our many shapes.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _by_head(operand: Tensor, heads: int) -> Tensor:
    return operand.unflatten(2, (heads, operand.shape[2] // heads)).transpose(1, 2)


def _reference(
    queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor | None, heads: int, causal: bool
) -> Tensor:
    """Written out, since torch's fused attention has no second derivative."""
    queries, keys, values = (_by_head(operand, heads) for operand in (queries, keys, values))
    scores = queries @ keys.mT * queries.shape[3] ** -0.5  # [B, heads, T, S]
    masked = torch.full(scores.shape[2:], causal, device=scores.device).triu(1)
    if padding is not None:
        masked = masked | padding.bool()[..., None, None, :]
    weights = scores.masked_fill(masked, torch.finfo(scores.dtype).min).softmax(3).masked_fill(masked, 0)
    return (weights @ values).transpose(1, 2).flatten(2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor | None, *settings: Any
    ) -> Tensor:
        ctx.save_for_backward(queries, keys, values, padding)
        ctx.settings = settings
        return kernel.attend((queries, keys, values), padding, *settings)[0]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (*operands, padding), (heads, causal) = ctx.saved_tensors, ctx.settings
        with as_written(grad_outputs[0].device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (*operands, padding, heads, causal), grad_outputs)
            return *kernel.attend(operands, padding, heads, causal, grad_outputs[0]), None, None, None


def multi_head_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: int,
    padding: Tensor | None = None,
    causal: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    """From ``queries`` [B, T, H], and ``keys`` and ``values`` [B, S, H] with their ``padding`` [B, S], to [B, T, H]."""
    operands, mode = (queries, keys, values), current_mode()
    if not dropout and fusable(*operands):
        product = Product(mode_for(mode, operands), device := queries.device)
        with as_written(device):
            if max(queries.shape[1], keys.shape[1], queries.shape[2] // heads) <= kernel.LONGEST:
                rounded = [product.result(each).contiguous() for each in operands]
                if torch.is_grad_enabled():
                    return _Attention.apply(*rounded, padding, heads, causal)
                return kernel.attend(rounded, padding, heads, causal)[0]
    if not (queries.numel() and keys.numel()):
        return _reference(queries, keys, values, padding, heads, causal)
    queries, keys, values = (_by_head(operand, heads) for operand in operands)
    visible = None if padding is None else ~padding[:, None, None]
    with sdpa_kernel(_WITHOUT_CUDNN) if is_accelerator(queries.device) else by_the_rules():
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible, dropout, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)
