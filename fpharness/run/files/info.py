"""``run.json``, and the format version that it shares with the summary."""

from typing import Any

from fpharness.json_record import JsonRecord
from fpharness.numerics.plans import Plan

FORMAT_VERSION = 1
ARM_VARIABLE = "FPHARNESS_ARM"


class Versioned(JsonRecord):
    """All that can be read of a file of any format."""

    format_version: int = FORMAT_VERSION


class RunOrigin(Versioned):
    """What is fixed when a run begins."""

    name: str
    corpus: dict[str, str]  # the SHA-256 of each split
    corpus_inputs: dict[str, str] | None = None  # the SHA-256 of each split's files and reading settings
    base_recipe: str  # TOML, before the command line's changes


class ScriptSettings(JsonRecord):
    """How a user's script is to run: as it told ``Run``, or as ``compare`` did."""

    seed: int
    precision: str
    layers: dict[str, str]  # modes, by pattern
    scaler: dict[str, Any]  # arguments of LossScaler, in place of the script's own
    nudge: float | None = None
    target: str | None = None
    moments: str | None = None  # in place of those that the script gives its Adam
    args: list[str] | None = None  # the words that its arm adds to the command, with any secret masked
    swept: str | None = None  # KEY=VALUE, where a sweep has put a value into the command

    @property
    def plan(self) -> Plan:
        return Plan.parse(self.precision, self.layers, self.target)


class ScriptArm(JsonRecord):
    """What ``compare`` puts into a script's environment, under ``ARM_VARIABLE``."""

    out: str
    settings: ScriptSettings
    sources: list[str] = []  # noqa: RUF012 (pydantic copies it) the scripts that the command names


class RunInfo(RunOrigin):
    recipe: str  # TOML, as training last took it up
    files: dict[str, str] | None = None  # the SHA-256 of each that the results rest on, by its path in the folder
    script: ScriptSettings | None = None  # only of a script's run, whose recipes and corpus are empty
