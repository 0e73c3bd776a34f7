"""The result of ``evaluate RUN RUN...``: each system's scores and their significance, as a record and as tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fpharness.compare.report.markup import csv_table, latex_table, markdown_table
from fpharness.compare.report.table import markdown_signatures, number_cell, signature_lines
from fpharness.json_record import JsonRecord
from fpharness.markdown import escaped
from fpharness.run.files.summary import metric_name
from fpharness.translation.experiments.systems import EvaluationSet
from fpharness.translation.search.scoring import by_direction, direction_name, metrics_of
from fpharness.translation.search.settings import ScoreSettings
from fpharness.translation.search.significance import LEVEL, RESAMPLES, Estimate, paired_bootstrap

Estimates = dict[str, Estimate]  # by metric
_FEW_SENTENCES = 100


@dataclass(frozen=True)
class Output:
    """One system's translations, and how they were made."""

    path: str
    weights: str
    precision: str
    hypotheses: list[str]


class SystemScores(JsonRecord):
    path: str
    weights: str
    precision: str
    scores: Estimates
    directions: dict[str, Estimates]  # the scores for each tag; empty unless the sources have several tags


class SideBySide(JsonRecord):
    baseline: str
    test_set: str
    sentences: int
    directions: dict[str, int]  # the number of sentences with each tag
    systems: dict[str, SystemScores]
    signatures: dict[str, str]
    answer: str


def compare_systems(
    outputs: Mapping[str, Output], test: EvaluationSet, tags: Sequence[str], settings: ScoreSettings
) -> SideBySide:
    """Test each system against the first, on the whole test set and on the sentences of each tag."""
    metrics, signatures, count = metrics_of(settings), {}, len(outputs)

    def estimates(texts: Sequence[Sequence[str]]) -> list[Estimates]:
        columns = {}
        for name, metric in metrics.items():
            columns[name], signatures[name] = paired_bootstrap(texts[:count], texts[count:], metric)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    texts = [*(output.hypotheses for output in outputs.values()), *test.references]
    whole, parts = estimates(texts), {tag: estimates(part) for tag, part in by_direction(tags, texts).items()}
    systems = {
        name: SystemScores(
            path=output.path,
            weights=output.weights,
            precision=output.precision,
            scores=whole[index],
            directions={tag: part[index] for tag, part in parts.items()},
        )
        for index, (name, output) in enumerate(outputs.items())
    }
    too_few = ["The test set is too small for a reliable test."] * (len(test.sources) < _FEW_SENTENCES)
    return SideBySide(
        baseline=next(iter(outputs)),
        test_set=test.name,
        sentences=len(test.sources),
        directions={tag: tags.count(tag) for tag in parts},
        systems=systems,
        signatures=signatures,
        answer=" ".join([*too_few, *_findings(outputs, systems)]),
    )


def _findings(outputs: Mapping[str, Output], systems: Mapping[str, SystemScores]) -> Iterator[str]:
    baseline, *others = systems
    for name in others:
        if outputs[name].hypotheses == outputs[baseline].hypotheses:
            yield f"{name} gives the same translations as {baseline}."
            continue
        clauses: dict[str, list[str]] = {}
        for metric, estimate in systems[name].scores.items():
            relation = "not significantly different from"
            if estimate.significant:
                relation = f"significantly {'better' if (estimate.difference or 0) > 0 else 'worse'} than"
            p_value = "" if estimate.p_value is None else f", p = {estimate.p_value:.3f}"
            clauses.setdefault(relation, []).append(f"{metric_name(metric)} ({estimate.difference:+z.2f}{p_value})")
        found = (f"{relation} {baseline} in {' and '.join(metrics)}" for relation, metrics in clauses.items())
        yield f"{name} is {', and '.join(found)}."


def _p_value(estimate: Estimate) -> str:
    return number_cell(estimate.p_value, ".3f") + "*" * bool(estimate.significant)


def rows_of(result: SideBySide) -> list[list[str]]:
    """Return a table with a column for each system."""
    systems = result.systems.values()
    parts = {"": [system.scores for system in systems]}
    parts |= {f"{direction_name(tag)} ": [system.directions[tag] for system in systems] for tag in result.directions}
    rows = [["", *result.systems]]
    for part, scores in parts.items():
        for metric in result.signatures:
            label, cells = f"{part}{metric_name(metric)}", [each[metric] for each in scores]
            rows.append([label, *(f"{cell.score:.2f} ± {cell.ci:.2f}" for cell in cells)])
            if len(systems) > 1:
                rows.append([f"{label} difference", *(number_cell(cell.difference, "+z.2f") for cell in cells)])
                rows.append([f"{label} p-value", *map(_p_value, cells)])
    return rows


def method_of(result: SideBySide) -> str:
    """Return the note that explains the table."""
    method = f"± is the 95% interval over {RESAMPLES:,} bootstrap resamples of the {result.sentences:,} sentences."
    if len(result.systems) > 1:
        method += (
            f" * marks p < {LEVEL} in the paired bootstrap test against {result.baseline}. The test covers these "
            "models, and not what another training seed would give."
        )
    if (fewest := min(result.directions.values(), default=result.sentences)) < _FEW_SENTENCES:
        method += f" With as few sentences as {fewest}, the bootstrap is unreliable."
    return method


def _records(result: SideBySide) -> Iterator[dict[str, object]]:
    """Yield a row of plain numbers for each system, and one more for each of its directions."""
    for name, system in result.systems.items():
        for tag, scores in [(None, system.scores), *system.directions.items()]:
            row: dict[str, object] = {"system": name, "direction": tag if tag is None else direction_name(tag)}
            row["sentences"] = result.sentences if tag is None else result.directions[tag]
            for metric, estimate in scores.items():
                row[metric] = estimate.score
                row |= {f"{metric}_{field}": getattr(estimate, field) for field in ("ci", "difference", "p_value")}
            yield row | {f"{metric}_signature": signature for metric, signature in result.signatures.items()}


def _to_markdown(result: SideBySide) -> str:
    parts = markdown_table(rows_of(result)), escaped(method_of(result)), markdown_signatures(result.signatures)
    return "\n\n".join(parts) + "\n"


TABLES: dict[str, Callable[[SideBySide], str]] = {
    ".md": _to_markdown,
    ".tex": lambda result: latex_table(rows_of(result), method_of(result), signature_lines(result.signatures)),
    ".csv": lambda result: csv_table([*_records(result)]),
}
