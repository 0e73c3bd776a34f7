"""The sentences that end a comparison's output: the answer, what it covers, and the warnings."""

import glob
import math
import os
import re
import shlex
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from fpharness.advice.limits import USUAL_REACH
from fpharness.advice.terms import NATS, Terms, percent
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.pairing import CONTROL, changes_from, has_format_cost, is_numerics_key
from fpharness.compare.results.records import Groups, RunRecord, are_scripts, baseline_of, paired
from fpharness.compare.results.result import Forecast, HeldOutLoss
from fpharness.compare.script.command import with_secrets_masked
from fpharness.compare.verdicts.held_out import comparable
from fpharness.compare.verdicts.one_experiment import unpaired_because
from fpharness.errors import abridge
from fpharness.run.alerts import LOW_BLEU
from fpharness.run.files.summary import Summary

_SATURATED_BLEU = 90.0
_SATURATED_LOSS = 0.1  # in nats per token
_MIN_MARGIN, _MAX_MARGIN = 1e-4, 0.1  # a useful margin lies between these shares of the baseline's loss
_VERDICT_ORDER = ("no_worse", "worse", "diverged", "inconclusive")


def _listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]


def coverage_phrase(share: float | None) -> str:
    return "" if share is None else f", in {percent(share)} of the matmul FLOPs"


def answer_of(
    losses: Mapping[str, HeldOutLoss | Forecast],
    margin: float,
    terms: Terms = NATS,
    coverage: Mapping[str, float | None] | None = None,
    length: str = "",
    growing: Collection[str] = (),
) -> str:
    """Return the answer in one sentence. The first arm is the baseline.

    ``length`` is a phrase such as " over 100 updates". It is added to the first verdict and to every ``no_worse``.
    """
    name, *others = losses
    if not others:
        return f"There is only one arm ({name}), and nothing to compare it with."
    # Arms with the same verdict, coverage, objection and trend share a clause.
    subjects = defaultdict[tuple[str, str, str | None, bool], list[str]](list)
    for label in sorted(others, key=lambda label: _VERDICT_ORDER.index(losses[label].verdict)):
        loss = losses[label]
        # An objection that mentions FLOPs already states the coverage.
        state_coverage = loss.difference is not None and "FLOPs" not in (loss.withheld or "")
        covered = coverage_phrase(coverage.get(label)) if coverage and state_coverage else ""
        subject = f"{label} ({terms.effect(loss.difference or 0)})" if loss.verdict == "worse" else label
        subjects[loss.verdict, covered, loss.withheld, loss.verdict == "no_worse" and label in growing].append(subject)
    clauses: list[str] = []
    for (verdict, covered, cause, may_not_last), labels in subjects.items():
        are, have = ("is", "has") if len(labels) == 1 else ("are", "have")
        predicate = verdict if verdict == "diverged" else f"{are} {verdict.replace('_', ' ')}"
        if verdict == "no_worse" or (verdict != "diverged" and not clauses):
            predicate += length
        if may_not_last:
            predicate += ", but the gap is still growing"
        if cause:
            predicate = f"{have} no verdict, because {cause}"
        clauses.append(f"{_listed(labels)}{covered}{',' if covered else ''} {predicate}")
    meaning = f" ({terms.effect(margin).removeprefix('+')})" if terms.is_nats else " in the loss"
    return f"Against {name}, at a margin of {margin:g}{terms.unit}{meaning}, {'; '.join(clauses)}."


def answer_for_single_runs(groups: Groups) -> str | None:
    """If each arm is a single run with a BLEU score, return an answer that lists the scores. Else return None."""
    runs = {label: records[0] for label, records in groups.items() if len(records) == 1}
    scores = [f"{run.scores.bleu:.2f} for {label}" for label, run in runs.items() if run.scores]
    if len(groups) < 2 or len(scores) < len(groups):
        return None
    folders = shlex.join(os.path.relpath(run.run.path) for run in runs.values())
    return (
        f"BLEU is {_listed(scores)}. A verdict on how they were trained needs three seeds of each. To test whether "
        f"these models differ significantly, run: fpharness evaluate {folders}"
    )


def _about_checkpoint(baseline: Sequence[RunRecord]) -> str | None:
    """Return a caveat if the runs began from a checkpoint.

    For a script, we suspect a checkpoint if all seeds have the same initial weights.
    """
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
    """Return the sentences that say what the verdicts cover, or None if nothing was measured."""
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
    words = ["fpharness", "compare", "--precision", ",".join(entries), *script.options(), *plan.options()]
    length_option = rf"(-\S*(?:step|iter|update)[^\s=]*[ =]){updates}(?= |$)"
    command, places = re.subn(length_option, r"\1{updates}", shlex.join(script.command))
    if places != 1:  # we cannot tell which option sets the script's length
        command = f"{shlex.join(script.command)} --YOUR-LENGTH-OPTION {{updates}}"
    return f"{shlex.join([*words, '--updates', str(updates), *horizon])} -- {command}"


def _about_evidence(groups: Groups) -> Iterator[str]:
    unchecked = [label for label, records in groups.items() if any(r.finished and not r.evidence for r in records)]
    if unchecked and len(groups) > 1:
        yield (
            f"The verdicts were not checked: the runs of {_listed(unchecked)} are from a release that recorded no "
            "evidence. Nothing shows that the runs were otherwise alike, or that their format really ran."
        )
    for record in (record for records in groups.values() for record in records):
        path = record.run.path
        for earlier in sorted(path.parent.glob(f"{glob.escape(path.name)}.unfinished-*/summary.json"))[-1:]:
            if (summary := Summary.read(earlier)).status == "failed":
                yield f"{record.name} failed before it was run again: {summary.error}"


def _about_baseline(name: str, records: Sequence[RunRecord], loss: HeldOutLoss) -> Iterator[str]:
    if diverged := sum(record.diverged for record in records):
        yield f"The baseline {name} failed: {diverged} of {len(records)} runs diverged. Those seeds are left out."
    elif not any(record.finished for record in records):
        yield f"The baseline {name} has no finished run, so nothing can be compared with it."
    if loss.loss is not None and not math.isfinite(loss.loss):
        yield f"The baseline {name} failed: its loss on the validation set is not finite."
    if not (scores := [record.scores.bleu for record in records if record.scores]):
        return
    if (bleu := statistics.fmean(scores)) < LOW_BLEU:
        yield (
            f"The baseline has failed to learn: its BLEU is {bleu:.1f}. A lower precision has almost nothing to "
            "lose, so no_worse means little. Train for longer."
        )
    elif bleu >= _SATURATED_BLEU or (loss.loss is not None and loss.loss < _SATURATED_LOSS):
        score = f"BLEU of {bleu:.1f}" if bleu >= _SATURATED_BLEU else f"loss of {loss.loss:.2g}"
        yield (
            f"The baseline is saturated, at a {score}. The task is too easy to show what a precision "
            "costs, so no_worse means little. Compare on real text, such as the multi30k-quick recipe."
        )


def _about_health(groups: Groups) -> Iterator[str]:
    notices = {label: {text for record in records for text in record.notices} for label, records in groups.items()}
    for text in sorted({text for own in notices.values() for text in own}):
        yield f"In {_listed([label for label in groups if text in notices[label]])}: {text}"
    for records in groups.values():
        first_alerts = {kind: (record, alert) for record in reversed(records) for kind, alert in record.alerts.items()}
        for record, alert in first_alerts.values():
            yield f"{record.name}, at update {alert.update:,}: {alert.message}"
        for record in records:
            if record.summary and not record.finished and (not record.diverged or len(groups) == 1):
                yield f"{record.name} {record.summary.status}. {record.summary.error}."


def _about_margin(loss: float | None, margin: float) -> Iterator[str]:
    if loss and math.isfinite(loss) and not _MIN_MARGIN <= margin / abs(loss) <= _MAX_MARGIN:
        verdict = "no_worse" if margin > abs(loss) * _MAX_MARGIN else "worse"
        yield (
            f"The margin is {margin:g}, and the baseline's loss is {loss:.3g}, so {verdict} means little. "
            f"For a margin of 1% of that loss, use --loss-margin {abs(loss) / 100:.1g}."
        )


def _differs_by_rounding_alone(groups: Groups, label: str) -> bool:
    baseline = baseline_of(groups)
    changes = (key for a, b in paired(baseline, groups[label]) for key in changes_from(a.setup, b.setup))
    return all(map(is_numerics_key, changes)) and not unpaired_because(baseline, groups[label])


def about_chaos(groups: Groups, losses: Mapping[str, HeldOutLoss], margin: float) -> str | None:
    """Return a warning if a mere change of rounding scatters the seeds' losses by more than the margin."""
    for label, loss in losses.items():
        if loss.verdict != "inconclusive" or loss.withheld or not loss.by_seed:
            continue
        mean, sd = statistics.fmean(loss.by_seed), statistics.stdev(loss.by_seed) if len(loss.by_seed) > 1 else 0
        noise = sd if abs(mean) < 2 * sd else 0  # a mean beyond two standard deviations is more likely a real effect
        if label == CONTROL:  # the control has no real effect, so its mean is noise too
            noise = math.hypot(mean, sd)
        if noise > margin and _differs_by_rounding_alone(groups, label):
            return (
                f"This training looks chaotic: {label} differs from the baseline by rounding alone, and that moves "
                f"the loss by about {noise:.2g} from seed to seed, against a margin of {margin:g}. A lower learning "
                "rate helps most, then a longer warm-up and a decay to zero. Or widen --loss-margin."
            )
    return None


def _about_scoring(groups: Groups, losses: Mapping[str, HeldOutLoss], update: int | None) -> Iterator[str]:
    baseline = baseline_of(groups)
    ends = {label: [r.metrics.updates for r in records if r.finished] for label, records in groups.items()}
    scored = [label for label in groups if losses[label].loss is not None]
    if update and (longer := [f"{label} to {max(ends[label]):,}" for label in scored if max(ends[label]) > update]):
        yield (
            f"The losses are from update {update:,}, the last that all arms share. Some arms trained for longer: "
            f"{_listed(longer)}. BLEU and chrF are from the end of each run."
        )
    used = comparable(groups)
    if unused := [r.run.path.name for label in scored for r in groups[label] if r.finished and r not in used[label]]:
        yield f"The loss leaves out {_listed(unused)}, whose tokenizer or validation set is not the baseline's."
    for record in [record for record in baseline if record.scores][:1]:
        yield from record.scoring.doubts() if record.scoring else ()


def about_missing_trends(groups: Groups, labels: Sequence[str], folder: ComparisonFolder) -> Iterator[str]:
    """Yield a warning if a script's baseline did not measure the trend of some of the arms in ``labels``."""
    baseline = [record for record in baseline_of(groups) if record.script and record.finished]
    tried = {label for record in baseline for label in record.format_costs(folder).by_arm}
    plans = {label: groups[label][0].setup.plan for label in labels if baseline and groups[label]}
    if untried := [x for x, plan in plans.items() if x not in tried and has_format_cost(plan, baseline[0].setup.plan)]:
        yield (
            f"The trend of {_listed(untried)} is unknown, because the baseline's runs did not measure it. They measure "
            "only the arms that are named when they start. If you added an arm later, compare all of them again with "
            "another --out."
        )


def warnings_of(groups: Groups, losses: Mapping[str, HeldOutLoss], update: int | None, margin: float) -> Iterator[str]:
    name, baseline = next(iter(groups.items()))
    yield from _about_baseline(name, baseline, losses[name])
    yield from _about_evidence(groups)
    yield from _about_health(groups)
    if not are_scripts(*groups.values()):
        yield from _about_scoring(groups, losses, update)
    elif len(groups) > 1:
        yield from _about_margin(losses[name].loss, margin)
        for summary in [record.summary for record in baseline if record.summary and record.finished][:1]:
            if 0 < (summary.validated_update or 0) < 0.9 * summary.updates / max(1, baseline[0].models):
                yield f"The script kept training after its last validation, at update {summary.validated_update:,}."
    control = losses.get(CONTROL)
    if chaos := about_chaos(groups, losses, margin):
        yield chaos
    elif control and control.high is not None and control.verdict != "no_worse":
        yield (
            "Even the control did not come out no_worse, so there are too few seeds or examples for this margin. "
            "Add seeds, or widen --loss-margin."
        )
