"""The fields of ``run.json``, and the version of the run folder's format."""

from typing import Any

from fpharness.json_record import JsonRecord
from fpharness.numerics.plans import Plan
from fpharness.precision.settings import PLAN_KEYS, PlanSettings

FORMAT_VERSION = 1
ARM_VARIABLE = "FPHARNESS_ARM"


class Versioned(JsonRecord):
    """The one field that ``run.json`` and ``summary.json`` have in every version of the format."""

    format_version: int = FORMAT_VERSION


class RunOrigin(Versioned):
    """The facts that are fixed when a run begins."""

    name: str
    corpus: dict[str, str]  # the SHA-256 of each split
    corpus_inputs: dict[str, str] | None = None  # the SHA-256 of each split's files and reading settings
    base_recipe: str  # the recipe as TOML, before the command line's changes


class ScriptSettings(JsonRecord):
    """The settings of a script's run. They come from the arguments of ``Run``, or from ``compare``."""

    seed: int
    precision: str
    layers: dict[str, str]  # the mode for each pattern of layer names
    scaler: dict[str, Any]  # arguments for LossScaler, which replace the script's own
    backward: str | None = None
    modes: dict[str, dict[str, Any]] = {}  # noqa: RUF012 (the definitions of the user's own modes)
    nudge: float | None = None  # the relative size of the noise that a control arm adds to its initial weights
    target: str | None = None
    moments: str | None = None  # the format of Adam's moments, which replaces the script's own
    args: list[str] | None = None  # the arguments that its arm adds to the command, with any secret masked
    swept: str | None = None  # KEY=VALUE, if a sweep has put a value into the command
    switch_at: int | float | None = None
    switch_to: str | None = None
    switch_layers: str | None = None
    updates: int | None = None  # the value that replaced {updates} in the command

    @property
    def plan(self) -> Plan:
        keys = {key: getattr(self, key) for key in PLAN_KEYS if key != "mode"}
        return PlanSettings.model_construct(mode=self.precision, **keys).plan.over(self.updates)


class ScriptArm(JsonRecord):
    """What ``compare`` passes to a script, as JSON in the environment variable ``ARM_VARIABLE``."""

    out: str
    settings: ScriptSettings
    # These are the script files that the command names.
    sources: list[str] = []  # noqa: RUF012 (pydantic copies it)
    # The other arms, by label. This run also scores its own weights in each of their precisions.
    others: dict[str, ScriptSettings] = {}  # noqa: RUF012


class RunInfo(RunOrigin):
    recipe: str  # the recipe as TOML, as it was at the last start or resume
    files: dict[str, str] | None = None  # the SHA-256 of each file that the results depend on, by its path
    script: ScriptSettings | None = None  # only a script's run has this, and its recipe and corpus are empty
