"""Tests whether systems differ in their scores on one test set, with sacrebleu's paired bootstrap (Koehn, 2004)."""

from collections.abc import Sequence
from typing import Any

from sacrebleu.significance import PairedTest

from fpharness.json_record import JsonRecord
from fpharness.machine.memory import require_memory
from fpharness.translation.search.scoring import Metric

RESAMPLES = 1000
LEVEL = 0.05
# sacrebleu keeps all resamples in memory at once, with an index and n-gram counts for every sentence that it draws.
_BYTES_PER_DRAW = 128


class Estimate(JsonRecord):
    """One system's score in one metric."""

    score: float
    mean: float  # over the resampled test sets
    ci: float  # half of the width of the 95% interval around that mean
    # The difference from the baseline's score. This and the next two fields are None for the baseline itself.
    difference: float | None
    p_value: float | None
    significant: bool | None


def check_size(sentences: int) -> None:
    require_memory(
        RESAMPLES * sentences * _BYTES_PER_DRAW, f"A bootstrap of {sentences:,} sentences", "Use a smaller test set."
    )


def paired_bootstrap(
    systems: Sequence[Sequence[str]], references: Sequence[Sequence[str]], metric: Metric
) -> tuple[list[Estimate], str]:
    """Return an estimate for each system's translations, and the signature. The first system is the baseline."""
    named: Any = [(str(index), metric.prepare(lines)) for index, lines in enumerate(systems)]
    test = PairedTest(named, {"": metric.scorer}, [*map(metric.prepare, references)], "bs", RESAMPLES)
    signatures, columns = test()
    ((name, signature),) = signatures.items()
    results: list[Any] = columns[name]
    estimates = []
    for result in results:
        difference = None if result is results[0] else result.score - results[0].score
        # sacrebleu counts the resamples whose difference exceeds the observed one. For identical systems none does, so
        # it would report its lowest p-value. The same happens with one sentence, whose resamples are all alike.
        p_value = None if difference is None or len(systems[0]) < 2 else result.p_value if difference else 1.0
        estimates.append(
            Estimate(
                score=result.score,
                mean=float(result.mean),
                ci=float(result.ci),
                difference=difference,
                p_value=p_value,
                significant=None if p_value is None else p_value < LEVEL,
            )
        )
    return estimates, f"{signature}{metric.detail}"
