"""Words the limits of a comparison's verdicts, and builds the command that forecasts a longer run."""

import re
import shlex
from collections.abc import Sequence

from fpharness.advice.limits import USUAL_REACH
from fpharness.advice.terms import Terms
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.pairing import CONTROL
from fpharness.compare.results.records import RunRecord
from fpharness.compare.script.command import with_secrets_masked
from fpharness.errors import abridge
from fpharness.keys import parse_toml, set_options


def _about_checkpoint(baseline: Sequence[RunRecord]) -> str | None:
    """Say so if the runs began from a checkpoint. For a script, we can only see the signs of that."""
    meaning = "they show what a precision costs from there on, and not what it would have done to the earlier training"
    settings = baseline[0].setup.settings
    if origin := settings.get("train.init_from") or settings.get("model.pretrained"):
        return f"Every arm continued from the same checkpoint ({origin}), so {meaning}."
    starts = [record.summary.fingerprints for record in baseline if record.summary and record.summary.fingerprints]
    if len(starts) < 2 or len({start.initial_weights for start in starts}) > 1:
        return None
    files = baseline[0].evidence.files if baseline[0].evidence else {}
    read = [name for name, file in files.items() if file.before_training and file.from_torch]
    after = f", after reading {abridge(read)}" if read else ""
    return f"Every arm and seed began from the same weights{after}. If those are from a checkpoint, {meaning}."


def scope_of(
    baseline: Sequence[RunRecord], update: int | None, examples: int | None, terms: Terms, horizon: int | None
) -> str | None:
    if update is None or examples is None or not baseline:
        return None
    sample = f"{examples:,} validation {terms.examples}" if examples > 1 else "this exact held-out set only"
    sentences = [f"The measurements cover {baseline[0].run.info().name} at update {update:,}, on {sample}."]
    sentences += filter(None, [_about_checkpoint(baseline)])
    if horizon:
        sentences.append("The forecast assumes the same settings, and cannot foresee a collapse late in the run.")
    else:
        sentences.append("Another learning rate or a longer run can come out differently.")
    return " ".join(sentences)


def horizon_command(plan: ComparisonPlan, folder: ComparisonFolder, updates: int) -> str:
    """Return the command that forecasts a longer run. It reuses this folder if compare can set the runs' length."""
    horizon = ["--horizon", str(USUAL_REACH * updates)]
    if not plan.script or plan.updates:
        trust = ["--trust-code"] if plan.script else []
        return shlex.join(["fpharness", "compare", "--out", str(folder.path), *horizon, *trust])
    script = with_secrets_masked(plan).script or plan.script
    entries = [label if label == CONTROL else plan.arm_files.get(label, label) for label in plan.modes]
    keys = ({"seed": script.seed} if script.seed != 1 else {}) | parse_toml(script.keys, "The comparison's plan")
    words = ["fpharness", "compare", "--precision", ",".join(entries), *set_options(keys), *plan.options()]
    length_option = rf"(-\S*(?:step|iter|update)[^\s=]*[ =]){updates}(?= |$)"
    command, places = re.subn(length_option, r"\1{updates}", shlex.join(script.command))
    if places != 1:  # we cannot tell which option sets the script's length
        command = f"{shlex.join(script.command)} --YOUR-LENGTH-OPTION {{updates}}"
    return f"{shlex.join([*words, '--updates', str(updates), *horizon])} -- {command}"
