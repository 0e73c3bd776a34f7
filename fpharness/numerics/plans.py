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
    """A default ``mode``, and overrides in ``layers``: glob patterns over module names, each with its mode.

    The ``target`` takes effect when the plan is applied to a model, in ``precision/planning.py``.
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
            raise InputError(f"{cast.name} casts the whole model, so no layer can have another mode.")
        if plan.tf32 and FP32 in plan.modes:
            raise InputError("tf32 and fp32 cannot share a model, since torch has one global TF32 flag. Choose one.")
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
        """Return the first of the plan's modes that has half-precision weights and no master weights."""
        return next((mode for mode in self.modes if mode.masterless), None)

    def mode_of(self, *names: str) -> Mode:
        """Return a module's mode, given all its names. The last pattern that matches it or an ancestor wins."""
        return self.named_mode(*names) or self.mode

    def named_mode(self, *names: str) -> Mode | None:
        """Return the mode that a pattern gives the module, or None if it only has the default."""
        paths = [name.split(".") for name in names]
        ancestors = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}
        matching = (mode for pattern, mode in reversed(self.layers) if _matches_any(pattern, ancestors))
        return next(matching, None)

    def fitted_to(self, names: Collection[str]) -> "Plan":
        """Check that every pattern matches one of these module names, and drop the modes that no module gets."""
        for pattern, _ in self.layers:
            if not _matches_any(pattern, names):
                nearest = sorted(filter(None, names), key=lambda name: -_similarity(pattern, name))[:_NEAREST_SHOWN]
                hint = f"The nearest names are {', '.join(nearest)}." if nearest else "The model has no sub-modules."
                raise InputError(f"The layer pattern {pattern!r} matches no module. {hint}")
        used = {self.mode_of(name) for name in names}
        return Plan(self.mode_of(""), tuple((pattern, mode) for pattern, mode in self.layers if mode in used))

    def within(self, names: Collection[str]) -> "Plan":
        """Drop the patterns that match none of these module names, because they are meant for another model."""
        return replace(self, layers=tuple(layer for layer in self.layers if _matches_any(layer[0], names)))

    def with_layers(self, layers: Iterable[tuple[str, Mode]]) -> "Plan":
        return replace(self, layers=(*self.layers, *layers))


@dataclass(frozen=True)
class LayerPlan:
    """The mode that a module ended up in, as recorded in the run's log."""

    mode: str
    shape: tuple[int, int] | None = None  # (out_features, in_features) of a quantized linear layer
    obstacle: str | None = None  # why a GPU training library could not quantize this layer, although the run did


def pattern_for(name: str) -> str:
    """Return the pattern that matches only this module."""
    return glob.escape(name)


def layer_flags(layers: Mapping[str, str]) -> str:
    """Return ``layers`` as ``--layer`` options for a shell."""
    return shlex.join(word for pattern, mode in layers.items() for word in ("--layer", f"{pattern}={mode}"))


def describe_plan(mode: str, layers: Mapping[str, str], target: str | None = None) -> str:
    others = ", ".join(f"{pattern} in {name}" for pattern, name in layers.items())
    return mode + (f" ({others})" if others else "") + (f" for {target}" if target else "")


def _matches_any(pattern: str, names: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names) if glob.has_magic(pattern) else pattern in names


def _similarity(pattern: str, name: str) -> float:
    """Score the name's best-matching suffix, since patterns often give only that. The full name breaks ties."""
    parts, wanted = name.lower().split("."), pattern.lower().strip("*.")
    ratios = [SequenceMatcher(None, wanted, ".".join(parts[start:])).ratio() for start in range(len(parts))]
    return max(ratios) + ratios[0] / 100
