"""Finds the layers whose matmuls can be quantized, counts their multiplications, and groups them for measuring."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import nn

from fpharness.advice.sensitivity import Subject
from fpharness.errors import InputError
from fpharness.numerics.modes import FP32, MODES
from fpharness.numerics.nested import floats_in
from fpharness.numerics.plans import Plan, pattern_for
from fpharness.numerics.targets import Target
from fpharness.precision.diagnostics.probe import Probe
from fpharness.precision.linear_layers import obstacle, output_layers
from fpharness.precision.notices import MODEL

GROUPS = (6, 24)  # the limit on the number of groups lies in this range, and is lower for a costly model
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # an index in a module's name, as in blocks.3.mlp


@dataclass(frozen=True)
class Group:
    """One or more layers that are measured together and get the same mode."""

    names: tuple[str, ...]  # as in named_modules(), so the model itself has an empty name
    patterns: tuple[str, ...]  # a plan's patterns that match only these layers and their children
    work: float  # the multiplications in a forward pass
    modes: frozenset[str]  # the quantized modes that all of these layers can run in

    @property
    def label(self) -> str:
        first = self.patterns[0] or MODEL
        return first if len(self.patterns) == 1 else f"{first} and {len(self.patterns) - 1} more"

    def __add__(self, other: "Group") -> "Group":
        names, patterns = self.names + other.names, self.patterns + other.patterns
        return Group(names, patterns, self.work + other.work, self.modes & other.modes)


def affordable_work(device: torch.device) -> float:
    """Return the budget for all measurements, in forward-pass multiplications. It amounts to a few minutes."""
    return 1e14 if device.type == "cuda" else 2e12


def _quantized_work(subject: Subject, batches: Sequence[Any]) -> dict[str, float]:
    """Run the batches in mxfp8, and return the number of multiplications in each layer that it quantized.

    This assumes that a layer multiplies each row of its input by each of its weight matrices once.
    """
    rows, probes = Counter[nn.Module](), {wrapper.model: Probe() for wrapper in subject.wrappers}

    def count(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        tensors = [tensor for tensor in floats_in((args, kwargs, output)) if tensor.dim() > 1]
        rows[module] += tensors[0].shape[:-1].numel() if tensors else 0

    with ExitStack() as stack:
        stack.enter_context(subject.following(Plan(MODES["mxfp8"])))
        stack.enter_context(torch.no_grad())
        for model, probe in probes.items():
            stack.enter_context(probe.watching(model))
            for module in model.modules():
                stack.enter_context(module.register_forward_hook(count, with_kwargs=True))
        list(subject.scores(batches))
    work: dict[str, float] = defaultdict(float)
    for model, probe in probes.items():
        for name in (name for name, layer in probe.layers().items() if layer.rounding):
            layer = model.get_submodule(name)
            recurse = isinstance(layer, nn.MultiheadAttention)  # it uses out_proj's weight without calling out_proj
            weights = sum(param.numel() for param in layer.parameters(recurse) if param.dim() > 1)
            work[name] += weights * (rows[layer] or min(filter(None, rows.values()), default=1))
    return work


def _deployable(subject: Subject, name: str, modes: Collection[str], outputs: set[nn.Module]) -> frozenset[str]:
    """Return the modes in which a target GPU can run the named layer. An output layer has none."""
    layers = [layer for each in subject.wrappers for own_name, layer in each.model.named_modules() if own_name == name]
    return frozenset(mode for mode in modes if not any(layer in outputs or obstacle(layer, mode) for layer in layers))


def layers_of(subject: Subject, batches: Sequence[Any], modes: Collection[str], target: Target | None) -> list[Group]:
    """Return a group for each layer that can be quantized, with its work on these batches and the modes it allows."""
    outputs = {layer for wrapper in subject.wrappers if target for layer in output_layers(wrapper.model)}
    layers = []
    for name, work in _quantized_work(subject, batches).items():
        if work:
            allowed = _deployable(subject, name, modes, outputs) if target else frozenset(modes)
            layers.append(Group((name,), (pattern_for(name),), work, allowed))
    if not any(layer.modes for layer in layers):
        if target:
            rule = f"For {target.name}, only linear layers of supported sizes can be, and never the output layer."
        else:
            rule = "Linear layers, LSTMs and attention projections can be, but convolutions cannot."
        raise InputError(f"No matmul of the wrapped model can be quantized, so there is nothing to advise on. {rule}")
    return layers


def _matched_by(pattern: str, names: Sequence[str]) -> list[str]:
    plan = Plan(FP32, ((pattern, MODES["bf16"]),))
    return [name for name in names if plan.mode_of(name) != FP32]


def _by_kind(layers: Sequence[Group]) -> list[Group]:
    """Group the layers whose names differ only in their indices, since they have the same job in different blocks."""
    kinds: dict[str, list[Group]] = {}
    for layer in layers:
        kinds.setdefault(_INDEX.sub("*", layer.patterns[0]), []).append(layer)
    names, groups = [layer.names[0] for layer in layers], []
    for pattern, members in kinds.items():
        group = reduce(add, members)
        one_pattern_suffices = len(members) > 1 and _matched_by(pattern, names) == list(group.names)
        groups.append(replace(group, patterns=(pattern,)) if one_pattern_suffices else group)
    return groups


def grouped(layers: Sequence[Group], max_groups: int) -> list[Group]:
    """Merge layers until there are at most ``max_groups``: first by kind, and then the neighbors with the least work.

    Layers that allow no quantized mode form one further group, which comes last.
    """
    groups = [layer for layer in layers if layer.modes]
    unquantized = [layer for layer in layers if not layer.modes]
    if len(groups) > max_groups:
        groups = _by_kind(groups)
    while len(groups) > max_groups:
        first = min(range(len(groups) - 1), key=lambda index: groups[index].work + groups[index + 1].work)
        groups[first : first + 2] = [groups[first] + groups[first + 1]]
    return [*groups, reduce(add, unquantized)] if unquantized else groups


def layer_modes(modes: Mapping[Group, str]) -> dict[str, str]:
    """Return a plan's modes by pattern. The last match wins, so a layer is listed after its parents."""
    entries = [(pattern, mode) for group, mode in modes.items() for pattern in group.patterns]
    return dict(sorted(entries, key=lambda entry: entry[0].count(".") + bool(entry[0])))
