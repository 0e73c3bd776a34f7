"""What a comparison comes to in words: the answer, what it covers, and what to beware of."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from fpharness.analysis.alerts import LOW_BLEU
from fpharness.analysis.comparison.pairing import CONTROL
from fpharness.analysis.comparison.result import HeldOutLoss
from fpharness.analysis.records import Groups, RunRecord, are_scripts
from fpharness.analysis.verdicts.held_out import comparable
from fpharness.analysis.verdicts.wording import NATS, Terms
from fpharness.errors import counted

_SATURATED_BLEU = 90.0
_FITTING_MARGINS = (1e-4, 0.1)  # shares of a script's loss
_SATURATED_LOSS = 0.1  # in nats a token


def _listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]


def answer_of(losses: Mapping[str, HeldOutLoss], margin: float, terms: Terms = NATS) -> str:
    """One sentence. The first arm is the baseline."""
    name, *others = losses
    by_verdict = {
        verdict: [label for label in others if losses[label].verdict == verdict]
        for verdict in ("no_worse", "worse", "diverged", "inconclusive")
    }
    by_verdict["worse"] = [f"{label} ({terms.gist(losses[label].difference or 0)})" for label in by_verdict["worse"]]
    phrases = {
        "no_worse": "{} {} no worse",
        "worse": "{} {} worse",
        "diverged": "{} diverged",
        "inconclusive": "{} {} not settled",
    }
    clauses = [
        phrases[verdict].format(_listed(labels), "is" if len(labels) == 1 else "are")
        for verdict, labels in by_verdict.items()
        if labels
    ]
    if not clauses:
        return f"There is only {name}, and nothing to compare it with."
    gist = f" ({terms.gist(margin).removeprefix('+')})" if terms.is_nats else " in the loss"
    return f"Against {name}, at a margin of {margin:g}{terms.unit}{gist}, {'; '.join(clauses)}."


def scope_of(name: str | None, update: int | None, examples: int | None, terms: Terms) -> str | None:
    if update is None or examples is None:
        return None
    sample = f"{examples:,} validation {terms.example}s" if examples > 1 else "these very held-out data, as one mean"
    return (
        f"The verdict covers {name} at update {update:,}, on {sample}. "
        "It holds for this learning rate and length: others can come out differently."
    )


def about_targets(groups: Groups) -> Iterator[str]:
    """How much of the model a verdict is about."""
    arms = defaultdict[tuple[str, int, float], list[str]](list)
    for label, records in groups.items():
        start = records[0].start if records else None
        if start and start.target and (shapes := [own.shape for own in start.layer_plans.values() if own.shape]):
            arms[start.target, len(shapes), sum(map(math.prod, shapes)) / start.parameters].append(label)
    for (target, layers, share), labels in arms.items():
        yield (
            f"Under the target {target}, what is narrow in {_listed(labels)} is {counted(layers, 'layer')}, with "
            f"{share:.0%} of the parameters."
        )


def _about_baseline(name: str, records: Sequence[RunRecord], loss: HeldOutLoss) -> Iterator[str]:
    if diverged := sum(record.diverged for record in records):
        yield f"The baseline {name} failed: {diverged} of {len(records)} runs diverged. Those seeds are left out."
    elif not any(record.finished for record in records):
        yield f"The baseline {name} has no finished run, so nothing can be measured against it."
    if loss.loss is not None and not math.isfinite(loss.loss):
        yield f"The baseline {name} failed: its loss on the validation set is not finite."
    if not (scores := [record.scores.bleu for record in records if record.scores]):
        return
    if (bleu := statistics.fmean(scores)) < LOW_BLEU:
        yield (
            f"The baseline has failed to learn: its BLEU is {bleu:.1f}. There is next to nothing for a precision to "
            "lose, so no_worse means little. Train for longer."
        )
    elif bleu >= _SATURATED_BLEU or (loss.loss is not None and loss.loss < _SATURATED_LOSS):
        yield (
            f"The baseline is saturated, at a BLEU of {bleu:.1f}. The task is too easy to show what a precision "
            "costs, so no_worse means little. Compare on real text, as with multi30k-quick."
        )


def _about_health(groups: Groups) -> Iterator[str]:
    notices = {label: {text for record in records for text in record.notices} for label, records in groups.items()}
    for text in sorted({text for own in notices.values() for text in own}):
        yield f"In {_listed([label for label in groups if text in notices[label]])}: {text}"
    for records in groups.values():
        firsts = {kind: (record, alert) for record in reversed(records) for kind, alert in record.alerts.items()}
        for record, alert in firsts.values():
            yield f"{record.run.path.resolve().name}, at update {alert.update:,}: {alert.message}"
        for record in records:
            if record.summary and not record.finished and (not record.diverged or len(groups) == 1):
                yield f"{record.run.path.resolve().name} {record.summary.status}. {record.summary.error}."


def _about_margin(loss: float | None, margin: float) -> Iterator[str]:
    if loss and math.isfinite(loss) and not _FITTING_MARGINS[0] <= margin / abs(loss) <= _FITTING_MARGINS[1]:
        verdict = "no_worse" if margin > abs(loss) * _FITTING_MARGINS[1] else "worse"
        yield (
            f"The margin is {margin:g}, and the baseline's loss {loss:.3g}, so {verdict} means little. "
            f"For 1% of that loss, give --loss-margin {abs(loss) / 100:.1g}."
        )


def about_chaos(losses: Mapping[str, HeldOutLoss], margin: float) -> str | None:
    """Whether an arm's difference is mostly luck, and as large as the margin. It can tell before any verdict."""
    for label, loss in losses.items():
        if not (seeds := loss.by_seed) or loss.verdict != "inconclusive":
            continue
        mean, deviation = statistics.fmean(seeds), statistics.stdev(seeds) if len(seeds) > 1 else 0
        moved = math.hypot(mean, deviation) if label == CONTROL else deviation if abs(mean) < 2 * deviation else 0
        if moved > margin:
            return (
                f"This training is chaotic: rounding alone, in {label}, moves the loss by about {moved:.2g}, "
                f"against a margin of {margin:g}. Seeds will settle little. A lower learning rate helps most, then a "
                "longer warm-up and a rate that decays to zero. Or widen --loss-margin."
            )
    return None


def _about_scoring(groups: Groups, losses: Mapping[str, HeldOutLoss], update: int | None) -> Iterator[str]:
    baseline = next(iter(groups.values()))
    ends = {label: [r.metrics.updates for r in records if r.finished] for label, records in groups.items()}
    scored = [label for label in groups if losses[label].loss is not None]
    if update and (longer := [f"{label} to {max(ends[label]):,}" for label in scored if max(ends[label]) > update]):
        yield (
            f"The losses are of update {update:,}, the last that all arms share. Some trained on: {_listed(longer)}. "
            "BLEU and chrF are from each run's end."
        )
    sound = comparable(groups)
    if odd := [r.run.path.name for label in scored for r in groups[label] if r.finished and r not in sound[label]]:
        yield f"Left out of the loss, for another tokenizer or validation set than the baseline's: {_listed(odd)}."
    for record in [record for record in baseline if record.scores][:1]:
        yield from record.scoring.doubts() if record.scoring else ()


def warnings_of(groups: Groups, losses: Mapping[str, HeldOutLoss], update: int | None, margin: float) -> Iterator[str]:
    name, baseline = next(iter(groups.items()))
    yield from _about_baseline(name, baseline, losses[name])
    yield from _about_health(groups)
    if not are_scripts(groups):
        yield from _about_scoring(groups, losses, update)
    elif len(groups) > 1:
        yield from _about_margin(losses[name].loss, margin)
        for summary in [record.summary for record in baseline if record.summary and record.finished][:1]:
            if 0 < (summary.validated_update or 0) < 0.9 * summary.updates / max(1, baseline[0].models):
                yield f"The script trains on after its last validation, at update {summary.validated_update:,}."
    control = losses.get(CONTROL)
    if chaos := about_chaos(losses, margin):
        yield chaos
    elif control and name != CONTROL and control.high is not None and control.verdict != "no_worse":
        yield (
            "Even the control is not no_worse: by rounding alone, runs drift too far apart for this margin. "
            "Add seeds, or widen --loss-margin."
        )
