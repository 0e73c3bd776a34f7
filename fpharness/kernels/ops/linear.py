"""The linear layer of our own models.

In decoding, the matmuls are so small that choosing a back end would take longer than multiplying. So during a search,
we pack each layer's weights once for the CPU kernel, and then call that kernel directly.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpharness.kernels.context import current_context
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.cpu.prepacked import PrepackedLinear
from fpharness.kernels.dispatch.scope import as_written, current_mode, mode_for
from fpharness.kernels.matmul import Matmul, linear
from fpharness.kernels.quantization import has_kernel
from fpharness.numerics.modes import Mode
from fpharness.numerics.scaling import Quantizer
from fpharness.torch_compat import function_modes_enabled, without_function_modes


def _prepacked(inputs: Tensor, weight: Tensor, bias: Tensor | None, mode: Mode) -> Callable[[Tensor], Tensor] | None:
    matmul, roles = Matmul(mode, inputs.device), mode.roles
    unquantized = mode.operands is None
    cacheable = fusable(inputs, weight, bias) and matmul.weight_cache(weight) is not None
    if not (cacheable and (unquantized or (roles.by_row and has_kernel(mode, "inputs")))):
        return None
    quantizer = None if roles.scaling is None else Quantizer.of(roles, "inputs")
    operand, bias = matmul.packed_weights(weight, 1), None if bias is None else matmul.result(bias)
    layer = PrepackedLinear(operand, bias, matmul.dtype if unquantized else inputs.dtype, matmul.dtype, quantizer)
    return (lambda rows: layer(matmul.result(rows))) if unquantized and inputs.dtype != matmul.dtype else layer


def linear_layer(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return ``F.linear(inputs, weight, bias)``, computed in the active mode."""
    layers, mode = current_context().prepacked_layers, current_mode()
    bypasses_scope = mode is not None and not torch.compiler.is_compiling() and not function_modes_enabled()
    unquantized_on_gpu = bypasses_scope and mode and not inputs.is_cpu and not mode.operands
    if mode and unquantized_on_gpu and (mode.autocast or inputs.dtype == weight.dtype):
        return F.linear(inputs, weight, bias)  # nothing needs rounding first
    if layers is not None and isinstance(weight, nn.Parameter) and not torch.is_grad_enabled():
        with without_function_modes():
            key = id(weight), mode and mode.name, inputs.dtype, torch.is_autocast_enabled("cpu"), inputs.shape[-1:]
            if key not in layers and inputs.shape[-1:] == weight.shape[1:]:
                layer_mode = mode_for(mode, (inputs, weight))
                with as_written(inputs.device):
                    # Holding the weight keeps its id from being reused.
                    layers[key] = _prepacked(inputs, weight, bias, layer_mode), weight
            if (prepacked := layers.get(key, (None,))[0]) and inputs.numel() and inputs.is_cpu:
                return prepacked(inputs.contiguous())
    return linear(inputs, weight, bias, mode_for(mode, (inputs, weight)))
