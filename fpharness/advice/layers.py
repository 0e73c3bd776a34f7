"""The layers of a model whose products a narrow mode reaches, how much each multiplies, and groups of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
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

GROUPS = (6, 24)  # the least and the most that are measured, if there are that many layers
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a name that is a place in a list


@dataclass(frozen=True)
class Group:
    """Layers that get one mode. A name is the module's, and is empty for the model itself."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]  # among the layers, they match just these and what is inside them
    work: float  # multiplications, in the forward pass
    modes: frozenset[str]  # the narrow ones that all of them can have

    @property
    def label(self) -> str:
        first = self.patterns[0] or MODEL
        return first if len(self.patterns) == 1 else f"{first} and {len(self.patterns) - 1} more"

    def __add__(self, other: "Group") -> "Group":
        names, patterns = self.names + other.names, self.patterns + other.patterns
        return Group(names, patterns, self.work + other.work, self.modes & other.modes)


def affordable_work(device: torch.device) -> float:
    """Multiplications of the forward pass, over all measurements: a few minutes of a GPU, or of a laptop."""
    return 1e14 if device.type == "cuda" else 2e12


def _narrowed_work(subject: Subject, batches: Sequence[Any]) -> dict[str, float]:
    """The multiplications for these batches in each layer that a narrow mode changes, by name.

    Each row that enters a layer is taken to meet each of its matrices once.
    """
    rows, probes = Counter[nn.Module](), {wrapper.model: Probe() for wrapper in subject.wrappers}

    def count(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        values = [tensor for tensor in floats_in((args, kwargs, output)) if tensor.dim() > 1]
        rows[module] += values[0].shape[:-1].numel() if values else 0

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
            inside_too = isinstance(layer, nn.MultiheadAttention)  # it never calls its out_proj
            values = sum(param.numel() for param in layer.parameters(inside_too) if param.dim() > 1)
            work[name] += values * (rows[layer] or min(filter(None, rows.values()), default=1))
    return work


def _deployable(subject: Subject, name: str, modes: Sequence[str], outputs: set[nn.Module]) -> frozenset[str]:
    layers = [
        found for wrapper in subject.wrappers if (found := dict(wrapper.model.named_modules()).get(name)) is not None
    ]
    return frozenset(mode for mode in modes if not any(own in outputs or obstacle(own, mode) for own in layers))


def layers_of(subject: Subject, batches: Sequence[Any], modes: Sequence[str], target: Target | None) -> list[Group]:
    """Each layer that has narrow products, with its work on these batches and those of ``modes`` that it can have."""
    outputs = {layer for wrapper in subject.wrappers if target for layer in output_layers(wrapper.model)}
    layers = [
        Group(
            (name,),
            (pattern_for(name),),
            work,
            _deployable(subject, name, modes, outputs) if target else frozenset(modes),
        )
        for name, work in _narrowed_work(subject, batches).items()
        if work
    ]
    if not any(layer.modes for layer in layers):
        raise InputError(
            "No product of the wrapped model can be narrowed, so there is nothing to advise on. "
            + (
                f"For {target.name}, only linear layers of fitting sizes can, and not the output layer."
                if target
                else "Linear layers, LSTMs and attention's projections can; convolutions cannot."
            )
        )
    return layers


def _covered(pattern: str, names: Sequence[str]) -> list[str]:
    plan = Plan(FP32, ((pattern, MODES["bf16"]),))
    return [name for name in names if plan.mode_of(name) != FP32]


def _by_kind(layers: Sequence[Group]) -> list[Group]:
    """Layers whose names differ only in their numbers have the same job in different blocks."""
    kinds: dict[str, list[Group]] = {}
    for layer in layers:
        kinds.setdefault(_INDEX.sub("*", layer.patterns[0]), []).append(layer)
    names, groups = [layer.names[0] for layer in layers], []
    for pattern, members in kinds.items():
        group = reduce(add, members)
        short = len(members) > 1 and _covered(pattern, names) == list(group.names)
        groups.append(replace(group, patterns=(pattern,)) if short else group)
    return groups


def grouped(layers: Sequence[Group], most: int) -> list[Group]:
    """Each layer alone, if there are at most ``most``. Otherwise by kind, and then the lightest neighbours together.

    Those that must stay wide come last, as one.
    """
    groups, wide = [layer for layer in layers if layer.modes], [layer for layer in layers if not layer.modes]
    groups = groups if len(groups) <= most else _by_kind(groups)
    while len(groups) > most:
        first = min(range(len(groups) - 1), key=lambda index: groups[index].work + groups[index + 1].work)
        groups[first : first + 2] = [groups[first] + groups[first + 1]]
    return [*groups, reduce(add, wide)] if wide else groups


def layer_modes(modes: Mapping[Group, str]) -> dict[str, str]:
    """A plan's table of patterns. The last match wins, so a layer comes after any that is around it."""
    entries = [(pattern, mode) for group, mode in modes.items() for pattern in group.patterns]
    return dict(sorted(entries, key=lambda entry: entry[0].count(".") + bool(entry[0])))
