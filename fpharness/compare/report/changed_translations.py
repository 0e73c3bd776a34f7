"""Finding the sentences whose translations differ most from the baseline's."""

from dataclasses import dataclass
from difflib import SequenceMatcher

from fpharness.compare.results.pairing import CONTROL
from fpharness.compare.results.records import Groups, baseline_of, scored_pairs

_SENTENCES_SHOWN = 5

Marked = list[tuple[str, bool]]  # each word, and whether it differs from the baseline's translation


@dataclass(frozen=True)
class Sentence:
    line: int
    source: str
    reference: str
    outputs: dict[str, Marked]


@dataclass(frozen=True)
class ChangedTranslations:
    seed: int
    total: int
    counts: dict[str, int]  # how many sentences each arm translates differently
    shown: list[Sentence]


def _marked(text: str, baseline: str) -> Marked:
    words = text.split()
    blocks = SequenceMatcher(None, baseline.split(), words, autojunk=False).get_matching_blocks()
    same = {block.b + offset for block in blocks for offset in range(block.size)}
    return [(word, index not in same) for index, word in enumerate(words)]


def _change(text: str, baseline: str) -> float:
    """Return how much two texts differ, from 0 to 1. It compares characters, since some languages have no spaces."""
    return 0 if text == baseline else 1 - SequenceMatcher(None, baseline, text, autojunk=False).ratio()


def changed_translations(groups: Groups) -> ChangedTranslations | None:
    """Compare the arms' translations for the baseline's first scored seed.

    Return None if fewer than two arms have translations for that seed.
    """
    baseline = [record for record in baseline_of(groups) if record.scores][:1]
    outputs = {label: pairs[0][1].text("hyp") for label, rs in groups.items() if (pairs := scored_pairs(baseline, rs))}
    if len(outputs) < 2:
        return None
    sources, references, first = (baseline[0].text(kind) for kind in ("src", "ref", "hyp"))
    changes = {label: list(map(_change, output, first)) for label, output in list(outputs.items())[1:]}
    ranked = {
        label: sorted((i for i, change in enumerate(own) if change), key=lambda i: -own[i])
        for label, own in changes.items()
    }
    # The arms take turns, with the control last, so that one bad arm does not fill the list.
    order = sorted(ranked, key=lambda label: label == CONTROL)
    turns = (ranked[label][rank] for rank in range(_SENTENCES_SHOWN) for label in order if rank < len(ranked[label]))
    shown = [
        Sentence(i + 1, sources[i], references[i], {label: _marked(out[i], first[i]) for label, out in outputs.items()})
        for i in list(dict.fromkeys(turns))[:_SENTENCES_SHOWN]
    ]
    counts = {label: len(lines) for label, lines in ranked.items()}
    return ChangedTranslations(baseline[0].setup.seed, len(sources), counts, shown)
