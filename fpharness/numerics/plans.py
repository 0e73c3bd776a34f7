"""A plan gives each layer of a model a mode."""

import glob
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

from fpharness.errors import InputError
from fpharness.numerics.modes import FP32, Mode, find_mode
from fpharness.numerics.targets import Target, find_target

_NEAREST_SHOWN = 3


@dataclass(frozen=True)
class Plan:
    """``mode`` for the whole model, but for ``layers``: shell patterns over module names, each with its mode.

    A ``target`` has its effect when the plan is fitted to a model, in ``precision/planning.py``.
    """

    mode: Mode
    layers: tuple[tuple[str, Mode], ...] = ()
    target: Target | None = None

    @classmethod
    def parse(cls, mode: str, layers: Mapping[str, str] | None = None, target: str | None = None) -> "Plan":
        if layers is not None and not (isinstance(layers, Mapping) and all(isinstance(key, str) for key in layers)):
            raise InputError(
                f'layers maps patterns of module names to modes, as in {{"*.wo": "fp32"}}, not {layers!r}.'
            )
        modes = tuple((pattern, find_mode(name)) for pattern, name in (layers or {}).items())
        plan = cls(find_mode(mode), modes, None if target is None else find_target(target))
        if plan.target:
            plan.target.check(plan.modes)
        if len(plan.modes) > 1 and (cast := next((mode for mode in plan.modes if mode.cast), None)):
            raise InputError(f"{cast.name} casts the whole model, so it cannot share one with another mode.")
        if plan.tf32 and FP32 in plan.modes:
            raise InputError(
                "tf32 and fp32 cannot share a model, because torch has one TF32 switch for a whole backward pass. "
                "Choose one of them."
            )
        return plan

    @property
    def modes(self) -> list[Mode]:
        return list(dict.fromkeys([self.mode, *(mode for _, mode in self.layers)]))

    @property
    def scaled(self) -> bool:
        return any(mode.scaled for mode in self.modes)

    @property
    def tf32(self) -> bool:
        return any(mode.tf32 for mode in self.modes)

    @property
    def masterless(self) -> Mode | None:
        """The first of its modes in which the optimizer updates half weights."""
        return next((mode for mode in self.modes if mode.masterless), None)

    def mode_of(self, *names: str) -> Mode:
        """Of the module with these names. The last pattern that matches it, or a module around it, decides."""
        return self.named_mode(*names) or self.mode

    def named_mode(self, *names: str) -> Mode | None:
        """The same, if a pattern decides."""
        paths = [name.split(".") for name in names]
        covering = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}
        matching = (mode for pattern, mode in reversed(self.layers) if _matches_any(pattern, covering))
        return next(matching, None)

    def fitted_to(self, names: Collection[str]) -> "Plan":
        """The plan for a model with these modules: checked, and without the modes that none of them ends up in."""
        for pattern, _ in self.layers:
            if not _matches_any(pattern, names):
                nearest = sorted(filter(None, names), key=lambda name: -_likeness(pattern, name))[:_NEAREST_SHOWN]
                hint = f"The nearest names are {', '.join(nearest)}." if nearest else "The model has no sub-modules."
                raise InputError(f"The layer pattern {pattern!r} matches no module. {hint}")
        used = {self.mode_of(name) for name in names}
        return Plan(self.mode_of(""), tuple((pattern, mode) for pattern, mode in self.layers if mode in used))

    def within(self, names: Collection[str]) -> "Plan":
        """Without the patterns that match none of these modules, and so are for another model."""
        return replace(self, layers=tuple(layer for layer in self.layers if _matches_any(layer[0], names)))

    def with_layers(self, layers: Iterable[tuple[str, Mode]]) -> "Plan":
        return replace(self, layers=(*self.layers, *layers))


@dataclass(frozen=True)
class LayerPlan:
    """What a plan makes of one module, for the log."""

    mode: str
    shape: tuple[int, int] | None = None  # the outputs and the inputs of a narrow linear layer
    obstacle: str | None = None  # why a GPU's library would not narrow it as the run did


def pattern_for(name: str) -> str:
    """The pattern that matches just this module."""
    return glob.escape(name)


def layer_flags(layers: Mapping[str, str]) -> str:
    """``layers`` as one would type them on the command line."""
    return shlex.join(word for pattern, mode in layers.items() for word in ("--layer", f"{pattern}={mode}"))


def describe_plan(mode: str, layers: Mapping[str, str], target: str | None = None) -> str:
    others = ", ".join(f"{pattern} in {name}" for pattern, name in layers.items())
    return mode + (f" ({others})" if others else "") + (f" for {target}" if target else "")


def _matches_any(pattern: str, names: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names) if glob.has_magic(pattern) else pattern in names


def _likeness(pattern: str, name: str) -> float:
    """A pattern often gives only a name's end, so the likest of its endings counts, and the whole breaks ties."""
    parts, wanted = name.lower().split("."), pattern.lower().strip("*.")
    ratios = [SequenceMatcher(None, wanted, ".".join(parts[start:])).ratio() for start in range(len(parts))]
    return max(ratios) + ratios[0] / 100
