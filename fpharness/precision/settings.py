"""The ``precision.*`` keys that recipes and compared scripts share. A key that is added here is accepted by both."""

import math
import shlex
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictFloat, StrictInt, ValidationInfo, model_validator

from fpharness.errors import InputError
from fpharness.keys import LAYER, OWN_MODES, SWITCH_KEYS, Keys, Limits, build, merge
from fpharness.numerics.modes import OwnModes, find_mode, own_modes
from fpharness.numerics.plans import Plan
from fpharness.numerics.targets import find_target
from fpharness.settings import Count, Free, NotNegative, Positive, Rescores, Settings


def _checked_modes(modes: OwnModes) -> OwnModes:
    own_modes(modes)
    return modes


def _mode_name(name: str, info: ValidationInfo) -> str:
    return find_mode(name, info.data.get("modes")).name


def _entry_name(name: str, info: ValidationInfo) -> str:
    """Check the mode in a layer's entry.

    An entry such as ``+nvfp4`` names only the backward mode. Its forward mode is the model's, which is not known here.
    """
    return "+" + _mode_name(name[1:], info) if name.startswith("+") else _mode_name(name, info)


Definitions = Annotated[dict[str, dict[str, Any]], AfterValidator(_checked_modes)]
ModeName = Annotated[str, AfterValidator(_mode_name)]
EntryName = Annotated[str, AfterValidator(_entry_name)]
TargetName = Annotated[str, AfterValidator(lambda name: find_target(name).name)]
MomentFormat = Literal["fp32", "int8", "int4"]


class PlanSettings(Settings):
    """The keys that choose the mode of each layer, before and after a switch."""

    modes: Rescores[Definitions] = {}  # noqa: RUF012 (it comes first, because the other keys can name these modes)
    mode: Rescores[ModeName] = "fp32"
    backward: Rescores[ModeName | None] = None
    layers: Rescores[dict[str, EntryName]] = {}  # noqa: RUF012 (pydantic copies it)
    target: Rescores[TargetName | None] = None
    switch_at: Free[StrictInt | StrictFloat | None] = None
    switch_to: Rescores[ModeName | None] = None
    switch_layers: Rescores[str | None] = None  # the words PATTERN=MODE, as a shell would split them

    @property
    def plan(self) -> Plan:
        layers = None
        if self.switch_layers is not None:
            layers = {
                key.removeprefix(LAYER): mode for key, mode in parse_layers(shlex.split(self.switch_layers)).items()
            }
        plan = Plan.parse(self.mode, self.layers, self.target, self.backward, self.modes)
        return plan.switching(self.switch_at, self.switch_to, layers, self.modes)

    def in_phase(self, index: int) -> Self:
        """Return the settings for one side of the precision switch. Index 0 is before the switch, and -1 is after."""
        phase = self.plan.phases[index]
        return self.model_copy(
            update={"mode": phase.mode.name, "backward": None, "layers": phase.layer_modes} | dict.fromkeys(SWITCH_KEYS)
        )


class _OnlyPlan(Settings):
    precision: PlanSettings = PlanSettings()


class ScalerSettings(Settings):
    """The keys that are passed to ``LossScaler``."""

    policy: Free[Literal["dynamic", "static", "hysteresis"]] = "dynamic"
    init_scale: Free[Positive] = 8192.0
    growth_interval: Free[Count] = 128
    growth_factor: Free[Annotated[Positive, Field(ge=1)]] = 2.0
    backoff_factor: Free[Annotated[Positive, Field(lt=1)]] = 0.5
    min_scale: Free[NotNegative] = 1e-4
    max_scale: Free[Positive | None] = None
    hysteresis: Free[Count] = 2


class PrecisionSettings(ScalerSettings, PlanSettings):
    @model_validator(mode="after")
    def _check_scale_range(self) -> Self:
        if self.plan.scaled and self.min_scale > (self.max_scale or math.inf):
            raise ValueError("precision.min_scale is above precision.max_scale")
        return self


PLAN_KEYS = list(PlanSettings.model_fields)
SCALER_KEYS = list(ScalerSettings.model_fields)

_FP32_MAX = 3.4e38  # the loss is multiplied by the scale in FP32
PRECISION_LIMITS: Limits = {
    "precision.switch_at": (0, 10**12),
    "precision.init_scale": (1e-30, _FP32_MAX),
    "precision.max_scale": (1e-30, _FP32_MAX),
    "precision.min_scale": (0, _FP32_MAX),
    "precision.growth_interval": (0, 10**12),
    "precision.growth_factor": (0, 1e6),
    "precision.backoff_factor": (1e-4, 1),
    "precision.hysteresis": (0, 10**6),
}


def definitions_in(keys: Keys) -> OwnModes:
    """Return the user's own modes that these keys define."""
    return build(_OnlyPlan, {key: value for key, value in keys.items() if key.startswith(OWN_MODES)}).precision.modes


def parse_layers(assignments: Iterable[str]) -> Keys:
    """Return the keys of the ``--layer PATTERN=MODE`` options. The mode ``none`` removes an earlier pattern."""
    keys: Keys = {}
    for assignment in assignments:
        pattern, _, mode = (part.strip() for part in assignment.rpartition("="))
        if not (pattern and mode):
            raise InputError(f"--layer takes PATTERN=MODE, as in --layer decoder.attention=fp32, not {assignment!r}.")
        keys = merge(keys, {LAYER + pattern: None if mode == "none" else mode})
    return keys
