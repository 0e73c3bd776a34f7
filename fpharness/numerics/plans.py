"""A plan gives each layer of a model a mode, and may switch to other modes once during training."""

import glob
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from numbers import Integral

from fpharness.errors import InputError
from fpharness.numerics.modes import FP32, Mode, OwnModes, find_mode
from fpharness.numerics.targets import Target, find_target

_NEAREST_SHOWN = 3

Layers = Mapping[str, str | Mapping[str, str]]  # for each pattern, a mode's name, or its "mode" and "backward"


@dataclass(frozen=True)
class Switch:
    # The number of the last update before the switch. A float is a fraction of the run's length.
    at: int | float
    to: "Plan"
    fraction: float | None = field(default=None, compare=False)  # the fraction that ``at`` was worked out from


@dataclass(frozen=True)
class Plan:
    """A default ``mode``, and overrides in ``layers``: glob patterns over module names, each with its mode.

    The ``target`` takes effect when the plan is applied to a model, in ``precision/planning.py``.
    """

    mode: Mode
    layers: tuple[tuple[str, Mode], ...] = ()
    target: Target | None = None
    switch: Switch | None = None

    @classmethod
    def parse(
        cls,
        mode: str,
        layers: Layers | None = None,
        target: str | None = None,
        backward: str | None = None,
        modes: OwnModes | None = None,
    ) -> "Plan":
        """Build a plan from the names of modes and of a target.

        ``backward`` applies only to the default ``mode``. A layer that has an entry in ``layers`` takes the modes of
        both its passes from that entry.
        """
        if layers is not None and not (isinstance(layers, Mapping) and all(isinstance(key, str) for key in layers)):
            raise InputError(
                f'layers maps patterns of module names to modes, as in {{"*.wo": "fp32"}}, not {layers!r}.'
            )
        default = find_mode(mode, modes)
        if backward is not None:
            if default.pair and default.backward != find_mode(backward, modes):
                raise InputError(f"{mode} already names its backward mode, so backward cannot be {backward}. Give one.")
            default = default.with_backward(find_mode(backward, modes))
        entries = tuple(
            (pattern, find_mode(_name_of(entry), modes, default)) for pattern, entry in (layers or {}).items()
        )
        plan = cls(default, entries, None if target is None else find_target(target))
        if plan.target:
            plan.target.check(plan.modes)
        if len(plan.modes) > 1 and (cast := next((mode for mode in plan.modes if mode.cast), None)):
            raise InputError(f"{cast.name} casts the whole model, so no layer can have another mode.")
        if plan.tf32 and FP32 in plan.modes:
            raise InputError("tf32 and fp32 cannot share a model, since torch has one global TF32 flag. Choose one.")
        return plan

    def switching(
        self, at: float | None, to: str | None, layers: Layers | None = None, modes: OwnModes | None = None
    ) -> "Plan":
        """Return the plan with a switch to the mode ``to``.

        Unless ``layers`` is given, a layer keeps its own mode after the switch if that mode is at least as precise as
        ``to``. Both passes switch to ``to``, unless ``to`` is a pair that gives each pass a mode.
        """
        if at is None and to is None and layers is None:
            return self
        if at is None or to is None:
            raise InputError("A switch needs both switch_at and switch_to, as in switch_at=900 and switch_to=bf16.")
        # 1.0 is refused, since it could mean the first update or the end of the run.
        is_whole = isinstance(at, Integral) or (isinstance(at, float) and at.is_integer() and at != 1)
        is_update = is_whole and not isinstance(at, bool) and at >= 1
        if not (is_update or (isinstance(at, float) and 0 < at < 1)):
            raise InputError(f"switch_at takes an update, such as 900, or a fraction between 0 and 1, not {at!r}.")
        modes = {**(modes or {}), **self.own_modes}
        if layers is None:
            new = find_mode(to, modes)
            layers = {pattern: _more_precise(own, new).name for pattern, own in self.layers}
        after = Plan.parse(to, layers, self.target.name if self.target else None, modes=modes)
        plan = replace(self, switch=Switch(int(at) if is_update else at, after))
        if mode := plan.masterless:
            raise InputError(f"A run cannot switch to or from {mode.name}, which has no master weights.")
        return plan

    def over(self, length: int | None) -> "Plan":
        """Return the plan for a run of ``length`` updates. A switch given as a fraction gets its update number."""
        if self.switch is None or isinstance(self.switch.at, int):
            return self
        if length is None:
            raise InputError(
                f"switch_at={self.switch.at} is a fraction, but the run's length is not known. Give the update's "
                "number. Under compare, you can also give --updates, and put {updates} into the command."
            )
        fraction = self.switch.at
        return replace(self, switch=replace(self.switch, at=max(1, round(fraction * length)), fraction=fraction))

    @property
    def phases(self) -> list["Plan"]:
        """The plans before and after the switch, or just this plan if it has none."""
        return [self] if self.switch is None else [replace(self, switch=None), self.switch.to]

    @property
    def lowest_phase(self) -> "Plan":
        """The phase that quantizes.

        If both phases quantize, or neither does, it is the one whose least precise mode has the fewest bits.
        """

        def precision(mode: Mode) -> list[int]:
            passes = (mode.forward.roles, mode.backward.roles)
            return [not mode.quantized, *(roles.inputs.bits + roles.weights.bits for roles in passes)]

        return min(self.phases, key=lambda phase: min(map(precision, phase.modes)))

    def after(self, updates: int) -> "Plan":
        """Return the phase that holds once this many updates are done."""
        return self.phases[self.switch is not None and updates >= self.switch.at]

    def for_each_phase(self, change: Callable[["Plan"], "Plan"]) -> "Plan":
        first, *later = map(change, self.phases)
        return replace(first, switch=self.switch and replace(self.switch, to=later[0]))

    @property
    def modes(self) -> list[Mode]:
        """The modes of all layers and passes, in all phases. A pair is listed as its two modes."""
        return list(dict.fromkeys(each for mode in self.entries for each in mode.passes))

    @property
    def entries(self) -> list[Mode]:
        """The default mode and the mode of each pattern, in all phases. A pair is listed as one mode."""
        return [self.mode, *(mode for _, mode in self.layers), *(self.switch.to.entries if self.switch else [])]

    @property
    def own_modes(self) -> OwnModes:
        """The definitions that are needed to find the plan's modes by their names."""
        return {mode.name: mode.definition for mode in self.modes if mode.definition}

    @property
    def layer_modes(self) -> dict[str, str]:
        return {pattern: mode.name for pattern, mode in self.layers}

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
        if self.switch:
            return self.for_each_phase(lambda phase: phase.fitted_to(names))
        for pattern, _ in self.layers:
            if not _matches_any(pattern, names):
                nearest = sorted(filter(None, names), key=lambda name: -_similarity(pattern, name))[:_NEAREST_SHOWN]
                hint = f"The nearest names are {', '.join(nearest)}." if nearest else "The model has no sub-modules."
                raise InputError(f"The layer pattern {pattern!r} matches no module. {hint}")
        used = {self.mode_of(name) for name in names}
        return Plan(self.mode_of(""), tuple((pattern, mode) for pattern, mode in self.layers if mode in used))

    def within(self, names: Collection[str]) -> "Plan":
        """Drop the patterns that match none of these module names, because they are meant for another model."""
        return self.for_each_phase(
            lambda phase: replace(phase, layers=tuple(each for each in phase.layers if _matches_any(each[0], names)))
        )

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


def _name_of(entry: str | Mapping[str, str]) -> str:
    if not isinstance(entry, Mapping):
        return entry
    if not entry or entry.keys() - {"mode", "backward"}:
        raise InputError(f"A layer's entry takes the keys mode and backward, not {dict(entry)}.")
    return f"{entry.get('mode') or ''}+{entry['backward']}" if entry.get("backward") else entry.get("mode", "")


def _more_precise(own: Mode, new: Mode) -> Mode:
    """Return a layer's mode after a switch to ``new``, choosing for each pass separately."""
    forward = own.forward if own.forward.is_as_precise_as(new.forward) else new.forward
    backward = own.backward if own.backward.is_as_precise_as(new.backward) else new.backward
    return forward if backward.scaled or backward.tf32 or forward.tf32 else forward.with_backward(backward)


def _matches_any(pattern: str, names: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names) if glob.has_magic(pattern) else pattern in names


def _similarity(pattern: str, name: str) -> float:
    """Return how closely a module's name resembles the pattern.

    Patterns often give only the end of a name, so the name's best-matching suffix counts. The full name breaks ties.
    """
    parts, wanted = name.lower().split("."), pattern.lower().strip("*.")
    ratios = [SequenceMatcher(None, wanted, ".".join(parts[start:])).ratio() for start in range(len(parts))]
    return max(ratios) + ratios[0] / 100
