"""What a comparison comes to in words: the answer, what it covers, and what to beware of."""

import glob
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from fpharness.advice.terms import NATS, Terms
from fpharness.compare.results.pairing import CONTROL, changes_from, is_numerics_key
from fpharness.compare.results.records import Groups, RunRecord, are_scripts, paired
from fpharness.compare.results.result import HeldOutLoss
from fpharness.compare.verdicts.held_out import comparable
from fpharness.compare.verdicts.one_experiment import unpaired_because
from fpharness.compare.verdicts.wording import percent
from fpharness.run.alerts import LOW_BLEU
from fpharness.run.files.summary import Summary

_SATURATED_BLEU = 90.0
_FITTING_MARGINS = (1e-4, 0.1)  # shares of a script's loss
_SATURATED_LOSS = 0.1  # in nats a token


def _listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]


def coverage_phrase(share: float | None) -> str:
    return "" if share is None else f", in {percent(share)} of the matmul FLOPs"


def answer_of(
    losses: Mapping[str, HeldOutLoss],
    margin: float,
    terms: Terms = NATS,
    coverage: Mapping[str, float | None] | None = None,
) -> str:
    """Return the answer in one sentence. The first arm is the baseline."""
    name, *others = losses
    order = ("no_worse", "worse", "diverged", "inconclusive")
    alike = defaultdict[tuple[str, str, str | None], list[str]](list)  # the arms that one clause is about
    for label in sorted(others, key=lambda label: order.index(losses[label].verdict)):
        loss = losses[label]
        covered = "" if loss.difference is None else coverage_phrase((coverage or {}).get(label))
        subject = f"{label} ({terms.gist(loss.difference or 0)})" if loss.verdict == "worse" else label
        alike[loss.verdict, "" if loss.withheld and "FLOPs" in loss.withheld else covered, loss.withheld].append(
            subject
        )
    clauses = []
    for (verdict, covered, cause), labels in alike.items():
        are, have = ("is", "has") if len(labels) == 1 else ("are", "have")
        predicates = (f"{are} no worse", f"{are} worse", "diverged", f"{are} not settled")
        predicate = f"{have} no verdict, because {cause}" if cause else predicates[order.index(verdict)]
        clauses.append(f"{_listed(labels)}{covered and f'{covered},'} {predicate}")
    if not clauses:
        return f"There is only {name}, and nothing to compare it with."
    gist = f" ({terms.gist(margin).removeprefix('+')})" if terms.is_nats else " in the loss"
    return f"Against {name}, at a margin of {margin:g}{terms.unit}{gist}, {'; '.join(clauses)}."


def scope_of(name: str | None, update: int | None, examples: int | None, terms: Terms) -> str | None:
    if update is None or examples is None:
        return None
    sample = f"{examples:,} validation {terms.examples}" if examples > 1 else "these very held-out data, as one mean"
    return (
        f"That covers {name} at update {update:,}, on {sample}. "
        "Another learning rate or a longer run can come out differently."
    )


def _about_evidence(groups: Groups) -> Iterator[str]:
    unchecked = [label for label, records in groups.items() if any(r.finished and not r.evidence for r in records)]
    if unchecked and len(groups) > 1:
        yield (
            f"The verdicts were not checked: the runs of {_listed(unchecked)} are from a release that recorded no "
            "evidence. Nothing shows that they are one experiment, or how much of their arithmetic ran in their format."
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
        figure = f"BLEU of {bleu:.1f}" if bleu >= _SATURATED_BLEU else f"loss of {loss.loss:.2g}"
        yield (
            f"The baseline is saturated, at a {figure}. The task is too easy to show what a precision "
            "costs, so no_worse means little. Compare on real text, as with multi30k-quick."
        )


def _about_health(groups: Groups) -> Iterator[str]:
    notices = {label: {text for record in records for text in record.notices} for label, records in groups.items()}
    for text in sorted({text for own in notices.values() for text in own}):
        yield f"In {_listed([label for label in groups if text in notices[label]])}: {text}"
    for records in groups.values():
        firsts = {kind: (record, alert) for record in reversed(records) for kind, alert in record.alerts.items()}
        for record, alert in firsts.values():
            yield f"{record.name}, at update {alert.update:,}: {alert.message}"
        for record in records:
            if record.summary and not record.finished and (not record.diverged or len(groups) == 1):
                yield f"{record.name} {record.summary.status}. {record.summary.error}."


def _about_margin(loss: float | None, margin: float) -> Iterator[str]:
    if loss and math.isfinite(loss) and not _FITTING_MARGINS[0] <= margin / abs(loss) <= _FITTING_MARGINS[1]:
        verdict = "no_worse" if margin > abs(loss) * _FITTING_MARGINS[1] else "worse"
        yield (
            f"The margin is {margin:g}, and the baseline's loss {loss:.3g}, so {verdict} means little. "
            f"For 1% of that loss, give --loss-margin {abs(loss) / 100:.1g}."
        )


def _differs_by_rounding_alone(groups: Groups, label: str) -> bool:
    baseline = next(iter(groups.values()))
    changes = (key for a, b in paired(baseline, groups[label]) for key in changes_from(a.setup, b.setup))
    return all(map(is_numerics_key, changes)) and not unpaired_because(baseline, groups[label])


def about_chaos(groups: Groups, losses: Mapping[str, HeldOutLoss], margin: float) -> str | None:
    """Warn if an arm's difference is mostly luck, and as large as the margin. It can tell before any verdict."""
    for label, loss in losses.items():
        seeds = loss.by_seed or []
        if (
            not seeds
            or loss.verdict != "inconclusive"
            or loss.withheld
            or not _differs_by_rounding_alone(groups, label)
        ):
            continue
        mean, deviation = statistics.fmean(seeds), statistics.stdev(seeds) if len(seeds) > 1 else 0
        moved = math.hypot(mean, deviation) if label == CONTROL else deviation if abs(mean) < 2 * deviation else 0
        if moved > margin:
            return (
                f"This training looks chaotic: {label} differs from the baseline by rounding alone, and that moves "
                f"the loss by about {moved:.2g} from seed to seed, against a margin of {margin:g}. A lower learning "
                "rate helps most, then a longer warm-up and a decay to zero. Or widen --loss-margin."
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
    yield from _about_evidence(groups)
    yield from _about_health(groups)
    if not are_scripts(groups):
        yield from _about_scoring(groups, losses, update)
    elif len(groups) > 1:
        yield from _about_margin(losses[name].loss, margin)
        for summary in [record.summary for record in baseline if record.summary and record.finished][:1]:
            if 0 < (summary.validated_update or 0) < 0.9 * summary.updates / max(1, baseline[0].models):
                yield f"The script trains on after its last validation, at update {summary.validated_update:,}."
    control = losses.get(CONTROL)
    if chaos := about_chaos(groups, losses, margin):
        yield chaos
    elif control and control.high is not None and control.verdict != "no_worse":
        yield (
            "Even the control is not no_worse, so these seeds and examples are too few for this margin. "
            "Add seeds, or widen --loss-margin."
        )
