"""The layers of a model whose products a narrow mode reaches, how much each multiplies, and groups of them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn

from fpharness.numerics.modes import FP32, MODES
from fpharness.numerics.nested import floats_in
from fpharness.numerics.plans import Plan, pattern_for
from fpharness.precision.notices import MODEL

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a name that is a place in a list


@dataclass(frozen=True)
class Group:
    """Layers that get one mode. A name is the module's, and is empty for the model itself."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]  # among the layers, they match just these and what is inside them
    work: float  # multiplications for each target token, in the forward pass

    @property
    def label(self) -> str:
        first = self.patterns[0] or MODEL
        return first if len(self.patterns) == 1 else f"{first} and {len(self.patterns) - 1} more"

    def __add__(self, other: "Group") -> "Group":
        return Group(self.names + other.names, self.patterns + other.patterns, self.work + other.work)


def multiplications(model: nn.Module, names: Sequence[str], run: Callable[[], int]) -> dict[str, float]:
    """Of each named layer, for each of the target tokens that ``run`` feeds the model and counts.

    Each row that enters a layer is taken to meet each of its matrices once.
    """
    rows = Counter[nn.Module]()

    def count(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        values = [tensor for tensor in floats_in((args, kwargs, output)) if tensor.dim() > 1]
        rows[module] += values[0].shape[:-1].numel() if values else 0

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_hook(count, with_kwargs=True))
        tokens = run()

    def work(layer: nn.Module) -> float:
        inside_too = isinstance(layer, nn.MultiheadAttention)  # it never calls its out_proj
        values = sum(param.numel() for param in layer.parameters(inside_too) if param.dim() == 2)
        return values * (rows[layer] or tokens) / tokens

    return {name: work(model.get_submodule(name)) for name in names}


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
