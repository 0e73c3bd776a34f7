"""Our layers' way to the product. A search's products are so small that finding the way each time would take longer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpharness.kernels.context import current_context
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.cpu.prepacked import PrepackedLinear
from fpharness.kernels.cpu.quantization import Quantizer
from fpharness.kernels.dispatch.scope import as_written, current_mode, mode_for
from fpharness.kernels.matmul import Matmul, linear
from fpharness.numerics.modes import Mode
from fpharness.torch_compat import function_modes_enabled, without_function_modes


def _prepacked(inputs: Tensor, weight: Tensor, bias: Tensor | None, mode: Mode) -> Callable[[Tensor], Tensor] | None:
    product, roles = Matmul(mode, inputs.device), mode.roles
    plain = mode.operands is None
    if not (fusable(inputs, weight, bias) and product.kept_weights(weight) is not None and (plain or roles.by_row)):
        return None
    quantizer = None if roles.scaling is None else Quantizer(roles.inputs, roles.scaling, by_row=True)
    operand, bias = product.reused_weights(weight, 1), None if bias is None else product.result(bias)
    layer = PrepackedLinear(operand, bias, product.dtype if plain else inputs.dtype, product.dtype, quantizer)
    return (lambda rows: layer(product.result(rows))) if plain and inputs.dtype != product.dtype else layer


def linear_layer(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` in the mode in force."""
    layers, mode = current_context().prepacked_layers, current_mode()
    unheard = mode is not None and not torch.compiler.is_compiling() and not function_modes_enabled()
    if unheard and mode and not inputs.is_cpu and not mode.operands and (mode.autocast or inputs.dtype == weight.dtype):
        return F.linear(inputs, weight, bias)  # a GPU's own product, with nothing to round first
    if layers is not None and isinstance(weight, nn.Parameter) and not torch.is_grad_enabled():
        with without_function_modes():
            key = id(weight), mode and mode.name, inputs.dtype, torch.is_autocast_enabled("cpu"), inputs.shape[-1:]
            if key not in layers and inputs.shape[-1:] == weight.shape[1:]:
                chosen = mode_for(mode, (inputs, weight))
                with as_written(inputs.device):
                    layers[key] = _prepacked(inputs, weight, bias, chosen), weight  # which keeps its id its own
            if (prepacked := layers.get(key, (None,))[0]) and inputs.numel() and inputs.is_cpu:
                return prepacked(inputs.contiguous())
    return linear(inputs, weight, bias, mode_for(mode, (inputs, weight)))
