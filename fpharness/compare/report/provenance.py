"""What it takes to repeat a comparison: the command, the settings, the data, the software and the machine."""

import json
import math
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from fpharness.advice import limits
from fpharness.compare.arms import CONTROL
from fpharness.compare.plan import ComparisonPlan, ScriptPlan
from fpharness.compare.report.page import Provenance
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.script.command import for_sharing
from fpharness.errors import InputError, counted
from fpharness.machine.hardware import Hardware
from fpharness.run.masking import masked
from fpharness.translation.experiments.records import comparison_recipe
from fpharness.translation.recipe.files import (
    changed,
    differences,
    keys_of,
    load_recipe,
    parse_keys,
    shipped_names,
    to_toml,
)
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import recipe_of


def _literal(value: Any) -> str:
    return "none" if value is None else "inf" if value == math.inf else json.dumps(value, ensure_ascii=False)


def _recipe_words(name: str, recipe: Recipe) -> list[str]:
    """A shipped recipe and the changes to it, if those give this recipe; or else the file."""
    with suppress(InputError):
        if name in shipped_names():
            start = {"model.pretrained": recipe.model.pretrained} if recipe.model.pretrained else {}
            shipped, keys = load_recipe(name, {"precision.on_overflow": "retry"} | start), keys_of(recipe)
            changes = {key: keys.get(key) for key in differences(shipped, recipe)}
            if changed(shipped, changes) == recipe and "data.downloads" not in changes:
                return [
                    name,
                    *(word for model in start.values() for word in ("--pretrained", model)),
                    *(word for key, value in changes.items() for word in ("--set", f"{key}={_literal(value)}")),
                ]
    return [f"{name}.toml"]


def _script_words(script: ScriptPlan) -> list[str]:
    keys = {"seed": script.seed} if script.seed != 1 else {}
    keys |= parse_keys(script.keys, Path())
    return [word for key, value in keys.items() for word in ("--set", f"{key}={_literal(value)}")]


def _added_minutes(plan: ComparisonPlan, compared: ComparedRuns) -> float:
    """Ample for the seeds that ``--settle`` added."""
    return 1 + sum(record.elapsed for records in compared.groups.values() for record in records[plan.seeds :]) / 30


def _command(plan: ComparisonPlan, subject: list[str], compared: ComparedRuns) -> str:
    entries = [f"{label}.toml" if label in plan.arms and label != CONTROL else label for label in plan.modes]
    words = ["fpharness", "compare", *subject, "--precision", ",".join(entries)]
    for flag, value, default in (
        ("--seeds", max(plan.seeds, min(map(len, compared.groups.values()))), limits.DEFAULT_SEEDS),
        ("--loss-margin", compared.loss_margin, limits.DEFAULT_LOSS_MARGIN),
        ("--margin", compared.margin, limits.DEFAULT_MARGIN),
        ("--nproc", plan.nproc, 1),
    ):
        words += [flag, str(value)] * (value != default)
    words += ["--sweep", f"{plan.sweep.key}={','.join(plan.sweep.values)}"] if plan.sweep else []
    words += ["--settle", str(math.ceil(_added_minutes(plan, compared)))] if plan.settled else []
    return shlex.join([*words, "--", *plan.script.command] if plan.script else words)


def _describe(hardware: Hardware) -> str:
    units = " and ".join(name for name, native in hardware.half_units.items() if native) or "no half-precision"
    threads = counted(hardware.threads, "thread")
    processes = f" in each of {hardware.processes} processes" if hardware.processes > 1 else ""
    return f"{hardware.name} ({hardware.device}), {threads}{processes}, with {units} units; {hardware.system}"


def provenance_of(compared: ComparedRuns) -> Provenance:
    records = [record for records in compared.groups.values() for record in records]
    summaries = [record.summary for record in records if record.summary]
    plan = (stored := compared.folder and compared.folder.plan()) and for_sharing(stored)
    recipe, commands, hashes = None, [], records[0].corpus
    if plan and plan.script:
        commands, hashes = [_command(plan, _script_words(plan.script), compared)], plan.script.sources
    elif plan and compared.folder:
        recipe = comparison_recipe(compared.folder, plan)
        commands = [_command(plan, _recipe_words(plan.name, recipe), compared)]
    elif not records[0].setup.is_script:
        recipe = recipe_of(records[0].run)
        commands = [shlex.join(["fpharness", "train", str(record.run.recipe_path)]) for record in records]
    arms = (
        {label: text for label, text in plan.arms.items() if label in plan.modes and label != CONTROL} if plan else {}
    )
    versions = (", ".join(f"{name} {number}" for name, number in each.versions if number) for each in summaries)
    return Provenance(
        commands=list(map(masked, commands)),
        files={f"{label}.toml": masked(text) for label, text in arms.items()},
        recipe_name=f"{plan.name if plan else 'recipe'}.toml",
        settings=masked(to_toml(keys_of(recipe))) if recipe else "",
        hashes=hashes,
        versions=list(dict.fromkeys(versions)),
        hardware=list(dict.fromkeys(_describe(summary.hardware) for summary in summaries)),
    )
