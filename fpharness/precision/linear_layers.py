"""Finding the layers that a GPU training library, such as torchao, would quantize."""

import copy
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fpharness.numerics.targets import MULTIPLES, fits

_HEAD = re.compile(r"(^|\.)(?!pre_|multi_)(\w+_)?((head|classifier|logits?|score)(\.|$)|heads\.\w+$)")
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.(.*\.)?[^.\d][^.]*$")  # a name such as layers.3.mlp


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """Return the output and input sizes of an ``nn.Linear`` or a Hugging Face ``Conv1D``, and otherwise None."""
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    sizes = vars(module)
    return (sizes["nf"], sizes["nx"]) if type(module).__name__ == "Conv1D" and {"nf", "nx"} <= sizes.keys() else None


def multiplies_by_weights(module: nn.Module) -> bool:
    looks_up = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return linear_shape(module) is not None or (not looks_up and any(p.dim() > 1 for p in module.parameters(False)))


def is_plain_linear(layer: Any) -> bool:
    """Return True if the layer computes ``F.linear`` of its own parameters, so that replacing it discards nothing.

    A subclass with its own ``forward`` counts if it declares ``plain_linear = True``, or if a call on a small copy
    does nothing but cast and multiply. The source of this function is part of every torchao export.
    """
    kind: Any = type(layer)
    if not isinstance(layer, nn.Module) or "weight" not in dict(layer.named_parameters(recurse=False)):
        return False
    if kind.forward is nn.Linear.forward or vars(kind).get("plain_linear"):
        return True
    if not isinstance(layer, nn.Linear) or any(True for _ in layer.children()):
        return (kind.forward.__module__, kind.forward.__qualname__) == ("transformers.pytorch_utils", "Conv1D.forward")

    class OnlyCasts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_matmul = func is F.linear and torch.is_autocast_enabled("cpu")
            if not is_matmul and func.__name__ not in ("__get__", "to", "type", "type_as", "bfloat16", "contiguous"):
                raise TypeError(func)
            return func(*args, **kwargs or {})

    values, small = torch.arange(72, device="cpu").sin().view(9, 8), copy.copy(layer)
    inputs, weight, bias = values[:4].bfloat16(), values[4:8], None if layer.bias is None else values[8, :4]
    try:
        with torch.autocast("cpu", torch.bfloat16):
            for training in (True, False):
                vars(small).update(weight=weight, bias=bias, training=training)
                with OnlyCasts():
                    outputs = kind.forward(small, inputs)
                if not torch.equal(outputs, F.linear(inputs, weight, bias)):
                    return False
    except Exception:  # whatever stopped this forward, it does more than cast
        return False
    return True


def obstacle(module: nn.Module, mode: str) -> str | None:
    """Return the reason why a library would not quantize this module, or None if it would."""
    if mode not in MULTIPLES:
        return f"no library trains in {mode}"
    if (shape := linear_shape(module)) is None:
        return "not a linear layer"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "inside nn.MultiheadAttention, which never calls it"
    is_ours = type(module).forward.__module__.startswith("fpharness.")  # our output layers only add a fused loss
    if not ((is_ours and "weight" in dict(module.named_parameters())) or is_plain_linear(module)):
        return "a custom forward or a computed weight"
    return None if fits(shape, mode) else f"sizes that are not multiples of {MULTIPLES[mode]}"


def output_layers(model: nn.Module) -> set[nn.Module]:
    """Return the linear layers that are declared as outputs, tied to an embedding, or named like a head.

    If there are none, return the last linear layer that is outside the model's repeated blocks.
    """
    linear = {name: module for name, module in model.named_modules() if linear_shape(module)}
    holders: list[Any] = [module for module in model.modules() if hasattr(module, "get_output_embeddings")]
    heads = (head for holder in holders if (head := holder.get_output_embeddings()) is not None)
    declared = {part for head in heads for part in head.modules()}  # with an adapter, a head has submodules
    tables = {p for module in model.modules() if isinstance(module, nn.Embedding) for p in module.parameters()}
    known = {
        module
        for name, module in linear.items()
        if module in declared or _HEAD.search(name) or not tables.isdisjoint(module.parameters())
    }
    return known or {*[module for name, module in linear.items() if not _IN_A_BLOCK.search(name)][-1:]}
