"""The Transformer's attention. It computes the softmax in FP32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fpharness.kernels.backends.hardware import is_accelerator
from fpharness.kernels.cpu import attention as kernel
from fpharness.kernels.cpu.attention import Form
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.derivatives import needs_reference, reference_gradients
from fpharness.kernels.dispatch.scope import as_written, current_mode, mode_for, through_the_scope
from fpharness.kernels.matmul import Matmul
from fpharness.kernels.ops.dropout import torch_dropout_mask
from fpharness.numerics.formats import FLOAT32

# On Hopper, torch prefers cuDNN's attention, which is slow for us because it builds a graph for each new shape.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _by_head(operand: Tensor, heads: int) -> Tensor:
    return operand.unflatten(2, (heads, operand.shape[2] // heads)).transpose(1, 2)


def _reference(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
    padding: Tensor | None,
    form: Form,
) -> Tensor:
    """Compute attention from basic operations, because torch's fused attention has no second derivative."""
    queries, keys, values = (_by_head(operand, form.heads) for operand in (queries, keys, values))
    scores = queries @ keys.mT * form.scale  # [B, heads, T, S]
    masked = torch.full(scores.shape[2:], form.causal, device=scores.device).triu(1)
    if padding is not None:
        masked = masked | padding.bool()[..., None, None, :]
    if bias is not None:
        scores, masked = scores + bias, masked | bias.isneginf()
    all_masked = masked.all(-1, keepdim=True)  # such a row gets zero weights, with no NaN in either pass
    weights = scores.masked_fill(masked, -torch.inf).masked_fill(all_masked, 0).softmax(3).masked_fill(all_masked, 0)
    return ((weights if dropout_mask is None else weights * dropout_mask) @ values).transpose(1, 2).flatten(2)


class _Attention(torch.autograd.Function):
    """Attention in the CPU kernel. It takes the same arguments as ``_reference``."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, ctx.form = arguments
        ctx.save_for_backward(*operands)
        return kernel.attend(operands, ctx.form)[0]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        with as_written(grad_outputs[0].device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (*ctx.saved_tensors, ctx.form), grad_outputs)
            return *kernel.attend(ctx.saved_tensors, ctx.form, grad_outputs[0]), None, None, None


def multi_head_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: int,
    padding: Tensor | None = None,
    causal: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from ``queries`` [B, T, H] to ``keys`` and ``values`` [B, S, H], ignoring ``padding`` [B, S]."""
    operands, mode = (queries, keys, values), current_mode()
    form = Form(heads, causal, max(1, queries.shape[2] // heads) ** -0.5)
    if not dropout and fusable(*operands):
        matmul = Matmul(mode_for(mode, operands), device := queries.device)
        with as_written(device):
            if max(queries.shape[1], keys.shape[1], queries.shape[2] // heads) <= kernel.LONGEST:
                rounded = [matmul.result(each).contiguous() for each in operands]
                if torch.is_grad_enabled():
                    return _Attention.apply(*rounded, None, None, padding, form)
                return kernel.attend((*rounded, None, None, padding), form)[0]
    if not (queries.numel() and keys.numel()):
        return _reference(*operands, None, None, padding, form)
    queries, keys, values = (_by_head(operand, heads) for operand in operands)
    visible = None if padding is None else ~padding[:, None, None]
    with sdpa_kernel(_WITHOUT_CUDNN) if is_accelerator(queries.device) else through_the_scope():
        outputs = F.scaled_dot_product_attention(queries, keys, values, visible, dropout, is_causal=causal)
    return outputs.transpose(1, 2).flatten(2)


def fused_attention_with_dropout(
    matmul: Matmul,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Run ``F.scaled_dot_product_attention`` with dropout in our CPU kernel. Return None if the kernel cannot run it.

    torch has no fused CPU kernel for this case. Ours draws the same dropout masks as torch would.
    """
    if not (type(dropout_p) is float and 0 < dropout_p < 1 and fusable(query, key, value) and query.dim() == 4):
        return None
    (batch, heads, length, size), key_length = query.shape, key.shape[2] if key.dim() == 4 else 0
    form = Form(heads, is_causal, size**-0.5 if scale is None else scale)
    shape = batch, heads, length, key_length
    short = max(length, key_length, size) <= kernel.LONGEST
    fits = short and key.shape == value.shape == (batch, heads, key_length, size)
    if not fits or form.scale < FLOAT32.smallest_normal or (is_causal and attn_mask is not None):
        return None
    bias = attn_mask
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        bias = torch.where(attn_mask, 0.0, -torch.inf)
    if not (fusable(bias) and all(each is None or each.is_floating_point() for each in (query, key, value, bias))):
        return None
    # Save copies, as torch does, because the caller may change its tensors before the backward pass.
    bias = None if bias is None else bias.to(torch.float32, copy=True).expand(shape)
    operands = (
        each.transpose(1, 2).to(matmul.dtype, copy=True, memory_format=torch.contiguous_format).flatten(2)
        for each in (query, key, value)
    )
    dropout_mask = torch_dropout_mask(query.new_empty(shape, dtype=torch.float32), dropout_p)
    return _by_head(_Attention.apply(*operands, bias, dropout_mask, None, form), heads).contiguous()
