"""Words the limits of a comparison's verdicts, and builds the command that forecasts a longer run."""

import re
import shlex
from collections.abc import Sequence

from fpharness.advice import limits
from fpharness.advice.terms import Terms
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.forecast.runs import USUAL_REACH
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.pairing import CONTROL
from fpharness.compare.results.records import RunRecord
from fpharness.compare.script.command import with_secrets_masked
from fpharness.errors import abridge
from fpharness.keys import parse_toml, set_options

_CHECKPOINT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".distcp")


def starting_point(baseline: Sequence[RunRecord]) -> str | None:
    """Return the name of the checkpoint that all the runs started from, or None if they were trained from scratch."""
    if not baseline:
        return None
    settings = baseline[0].setup.settings
    if origin := settings.get("train.init_from") or settings.get("model.pretrained"):
        return str(origin)
    files = [record.evidence.files if record.evidence else {} for record in baseline]
    read = [
        name
        for name, file in files[0].items()
        if file.before_training and (file.from_torch or name.endswith(_CHECKPOINT_SUFFIXES))
        if all(name in own for own in files)
    ]
    return abridge(read) if read and _same_for_all_seeds(baseline) else None  # such a file may also hold data


def _same_for_all_seeds(baseline: Sequence[RunRecord]) -> bool:
    starts = [record.summary.fingerprints for record in baseline if record.summary and record.summary.fingerprints]
    return len(starts) > 1 and len({start.initial_weights for start in starts}) == 1


def scope_of(
    baseline: Sequence[RunRecord], update: int | None, examples: int | None, terms: Terms, horizon: int | None
) -> str | None:
    if update is None or examples is None or not baseline:
        return None
    sample = f"{examples:,} validation {terms.examples}" if examples > 1 else "this exact held-out set only"
    sentences = [f"The measurements cover {baseline[0].run.info().name} at update {update:,}, on {sample}."]
    meaning = "they show what a precision costs from there on, and not what it would have done to the earlier training"
    if start := starting_point(baseline):
        sentences.append(f"Every arm continued from the same checkpoint ({start}), so {meaning}.")
    elif _same_for_all_seeds(baseline):  # we cannot see safetensors files being read, since Rust opens them
        sentences.append(f"Every arm and seed began from the same weights. If those are a checkpoint's, {meaning}.")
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
    entries = [f"{label}.toml" if label in plan.arms and label != CONTROL else label for label in plan.modes]
    words = ["fpharness", "compare", "--precision", ",".join(entries), *set_options(parse_toml(script.keys, "plan"))]
    words += ["--loss-margin", str(plan.loss_margin)] if plan.loss_margin != limits.DEFAULT_LOSS_MARGIN else []
    command, places = re.subn(rf"(?<=[ =]){updates}(?= |$)", "{updates}", shlex.join(script.command))
    if places != 1:  # we cannot tell which option sets the script's length
        command = f"{shlex.join(script.command)} --YOUR-LENGTH-OPTION {{updates}}"
    return f"{shlex.join([*words, '--updates', str(updates), *horizon])} -- {command}"
