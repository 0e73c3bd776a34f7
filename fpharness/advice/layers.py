"""The layers of a model whose products a narrow mode reaches, how much each multiplies, and groups of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fpharness.advice.sensitivity import Subject
from fpharness.errors import InputError
from fpharness.numerics.modes import FP32, MODES
from fpharness.numerics.nested import floats_in
from fpharness.numerics.plans import Plan, pattern_for
from fpharness.precision.diagnostics.probe import Probe
from fpharness.precision.notices import MODEL

GROUPS = (6, 24)  # the least and the most that are measured, if there are that many layers
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a name that is a place in a list


@dataclass(frozen=True)
class Group:
    """Layers that get one mode. A name is the module's, and is empty for the model itself."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]  # among the layers, they match just these and what is inside them
    work: float  # multiplications, in the forward pass

    @property
    def label(self) -> str:
        first = self.patterns[0] or MODEL
        return first if len(self.patterns) == 1 else f"{first} and {len(self.patterns) - 1} more"

    def __add__(self, other: "Group") -> "Group":
        return Group(self.names + other.names, self.patterns + other.patterns, self.work + other.work)


def affordable_work(device: torch.device) -> float:
    """Multiplications of the forward pass, over all measurements: a few minutes of a GPU, or of a laptop."""
    return 1e14 if device.type == "cuda" else 2e12


def narrowed_work(subject: Subject, batches: Sequence[Any]) -> dict[str, float]:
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
    if not any(work.values()):
        raise InputError(
            "No product of the wrapped model can be narrowed, so there is nothing to advise on. Linear layers, LSTMs "
            "and attention's projections can; convolutions cannot."
        )
    return dict(work)


def _covered(pattern: str, names: Sequence[str]) -> list[str]:
    plan = Plan(FP32, ((pattern, MODES["bf16"]),))
    return [name for name in names if plan.mode_of(name) != FP32]


def _by_kind(work: Mapping[str, float]) -> list[Group]:
    """Layers whose names differ only in their numbers have the same job in different blocks."""
    kinds: dict[str, list[str]] = {}
    for name in work:
        kinds.setdefault(_INDEX.sub("*", pattern_for(name)), []).append(name)
    groups = []
    for pattern, names in kinds.items():
        short = len(names) > 1 and _covered(pattern, list(work)) == names
        patterns = (pattern,) if short else tuple(map(pattern_for, names))
        groups.append(Group(tuple(names), patterns, sum(work[name] for name in names)))
    return groups


def grouped(work: Mapping[str, float], most: int) -> list[Group]:
    """Each layer alone, if there are at most ``most``. Otherwise by kind, and then the lightest neighbours together."""
    if len(work) <= most:
        return [Group((name,), (pattern_for(name),), amount) for name, amount in work.items()]
    groups = _by_kind(work)
    while len(groups) > most:
        first = min(range(len(groups) - 1), key=lambda index: groups[index].work + groups[index + 1].work)
        groups[first : first + 2] = [groups[first] + groups[first + 1]]
    return groups


def layer_modes(modes: Mapping[Group, str]) -> dict[str, str]:
    """A plan's table of patterns. The last match wins, so a layer comes after any that is around it."""
    entries = [(pattern, mode) for group, mode in modes.items() for pattern in group.patterns]
    return dict(sorted(entries, key=lambda entry: entry[0].count(".") + bool(entry[0])))
