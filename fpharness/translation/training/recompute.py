"""Activation checkpointing: a model's blocks keep only their inputs, and run again in the backward pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fpharness.kernels.context import context_with
from fpharness.machine.memory import trim_heap
from fpharness.numerics.nested import floats_in
from fpharness.precision.weights import keeps_statistics
from fpharness.translation.models.base import TranslationModel


def blocks_of(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the model's outermost module lists, and any recurrent layer outside those."""
    for child in model.children():
        if isinstance(child, nn.ModuleList):
            for member in child:
                yield from blocks_of(nn.Sequential(member)) if isinstance(member, nn.ModuleList) else [member]
        else:
            yield from [child] if isinstance(child, nn.RNNBase) else blocks_of(child)


def _recomputed(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    def forward(*unused: Tensor) -> Any:
        trim_heap()
        return type(block).forward(block, *args, **kwargs)

    inputs = floats_in((args, kwargs))  # checkpoint uses these to find the devices whose generators it restores
    return checkpoint(forward, *inputs, use_reentrant=False) if torch.is_grad_enabled() else forward()


def _without_kept_logits(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with context_with(recompute_logits=True):
        return type(layer).forward(layer, *args, **kwargs)


def recompute_activations(model: TranslationModel) -> None:
    output_layer = model.get_output_embeddings()
    vars(output_layer)["forward"] = partial(_without_kept_logits, output_layer)
    for block in blocks_of(model):
        # Recomputing a block with running statistics would update them twice.
        if [*block.parameters()] and not any(map(keeps_statistics, block.modules())):
            vars(block)["forward"] = partial(_recomputed, block)
