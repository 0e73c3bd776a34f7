"""The report's section on how to repeat the runs: the command, the settings, the data, the software and the machine."""

import math
import shlex
from dataclasses import dataclass

from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.results.pairing import CONTROL
from fpharness.errors import counted
from fpharness.machine.hardware import Hardware
from fpharness.run.masking import masked


@dataclass(frozen=True)
class Provenance:
    commands: list[str]
    files: dict[str, str]  # each arm's TOML, by its file name in the command
    recipe_name: str
    settings: str  # the whole recipe, as TOML. A script has none
    hashes: dict[str, str]  # the SHA-256 of each split of the data
    versions: list[str]  # if the runs differ, this and the next field have several entries
    hardware: list[str]


def compare_command(plan: ComparisonPlan, compared: ComparedRuns, before: list[str], after: list[str]) -> str:
    """Return the command that repeats a comparison. ``before`` and ``after`` go around the plan's options."""
    arm_files = _arm_files(plan)
    entries = [f"{label}.toml" if f"{label}.toml" in arm_files else label for label in plan.modes]
    seeds = max(plan.seeds, min(map(len, compared.groups.values())))
    shown = plan.model_copy(update={"seeds": seeds, "loss_margin": compared.loss_margin, "margin": compared.margin})
    words = ["fpharness", "compare", *before, "--precision", ",".join(entries), *shown.options()]
    if plan.settled:  # allow twice the time that the added seeds took, and a minute more
        seconds = sum(record.elapsed for records in compared.groups.values() for record in records[plan.seeds :])
        words += ["--settle", str(math.ceil(1 + seconds / 30))]
    return shlex.join([*words, *after])


def build_provenance(
    compared: ComparedRuns, plan: ComparisonPlan | None, commands: list[str], settings: str, hashes: dict[str, str]
) -> Provenance:
    """Add the arms' files, the library versions and the hardware to the given facts, and mask any secrets."""
    summaries = [record.summary for record in compared.records if record.summary]
    versions = (", ".join(f"{name} {number}" for name, number in each.versions if number) for each in summaries)
    return Provenance(
        commands=list(map(masked, commands)),
        files={name: masked(text) for name, text in _arm_files(plan).items()} if plan else {},
        recipe_name=f"{plan.name if plan else 'recipe'}.toml",
        settings=masked(settings),
        hashes=hashes,
        versions=list(dict.fromkeys(versions)),
        hardware=list(dict.fromkeys(_describe(summary.hardware) for summary in summaries)),
    )


def _arm_files(plan: ComparisonPlan) -> dict[str, str]:
    return {f"{label}.toml": text for label, text in plan.arms.items() if label in plan.modes and label != CONTROL}


def _describe(hardware: Hardware) -> str:
    formats = " and ".join(name for name, native in hardware.half_units.items() if native)
    support = f"hardware support for {formats}" if formats else "no hardware support for half precision"
    threads = counted(hardware.threads, "thread")
    processes = f" in each of {hardware.processes} processes" if hardware.processes > 1 else ""
    return f"{hardware.name} ({hardware.device}), {threads}{processes}, with {support}; {hardware.system}"
