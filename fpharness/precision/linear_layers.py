"""Finding the layers that a GPU training library, such as torchao, would quantize."""

import re
from typing import Any

from torch import nn

from fpharness.numerics.targets import MULTIPLES, fits

_HEAD = re.compile(r"(^|\.)(?!pre_|multi_)(\w+_)?((head|classifier|logits?|score)(\.|$)|heads\.\w+$)")
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.(.*\.)?[^.\d][^.]*$")  # a name such as layers.3.mlp
_PLAIN_PACKAGES = ("torch.nn.", "fpharness.", "transformers.pytorch_utils")  # their linear layers do nothing extra


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """Return the output and input sizes of an ``nn.Linear`` or a Hugging Face ``Conv1D``, and otherwise None."""
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    sizes = vars(module)
    return (sizes["nf"], sizes["nx"]) if type(module).__name__ == "Conv1D" and {"nf", "nx"} <= sizes.keys() else None


def multiplies_by_weights(module: nn.Module) -> bool:
    looks_up = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return linear_shape(module) is not None or (not looks_up and any(p.dim() > 1 for p in module.parameters(False)))


def obstacle(module: nn.Module, mode: str) -> str | None:
    """Return the reason why a library would not quantize this module, or None if it would."""
    if mode not in MULTIPLES:
        return f"no library trains in {mode}"
    if (shape := linear_shape(module)) is None:
        return "not a linear layer"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "inside nn.MultiheadAttention, which never calls it"
    plain_forward = type(module).forward.__module__.startswith(_PLAIN_PACKAGES)
    if not plain_forward or "weight" not in dict(module.named_parameters()):
        return "a custom forward or a computed weight"
    return None if fits(shape, mode) else f"sizes that are not multiples of {MULTIPLES[mode]}"


def output_layers(model: nn.Module) -> set[nn.Module]:
    """Return the linear layers that the model declares as outputs, ties to an embedding, or names like a head.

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
