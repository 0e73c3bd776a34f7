"""Build the report on a corpus. ``check`` prints it, and ``train`` prints its warnings."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from fpharness.json_record import JsonRecord
from fpharness.translation.data.checks.findings import BITS, HARMS, marks_of
from fpharness.translation.data.corpus import Corpus
from fpharness.translation.data.split import LINES_SHOWN, Lines, Split, describe_lines

_SAMPLES = 3


class Lengths(JsonRecord):
    min: int
    mean: float
    median: int
    p99: int
    max: int

    @classmethod
    def of(cls, counts: Counter[int]) -> "Lengths":
        lengths = sorted(counts)
        running = np.cumsum([counts[length] for length in lengths])
        median, p99 = (lengths[int(np.searchsorted(running, share * running[-1]))] for share in (0.5, 0.99))
        mean = sum(length * count for length, count in counts.items()) / counts.total()
        return cls(min=lengths[0], mean=round(mean, 2), median=median, p99=p99, max=lengths[-1])


class Sample(JsonRecord):
    file: str
    line: int
    source: str
    target: str


class Finding(JsonRecord):
    count: int
    lines: Lines  # the first few affected lines
    serious: bool
    message: str


class SplitReport(JsonRecord):
    files: list[str]
    pairs: int
    kept: int
    dropped: dict[str, int]
    dropped_lines: dict[str, Lines]
    sha256: str
    words: dict[str, Lengths]  # the sentence lengths in words, under the keys "source" and "target"
    notes: list[str]
    samples: list[Sample]
    findings: dict[str, Finding]
    held_out: int = 0  # set only for the training split


class CorpusReport(JsonRecord):
    train: SplitReport
    val: SplitReport
    test: SplitReport | None
    overlap: int

    def splits(self) -> dict[str, SplitReport]:
        return {name: split for name, split in (("train", self.train), ("val", self.val), ("test", self.test)) if split}


def _samples(split: Split, lowercase: bool) -> Iterator[Sample]:
    """Yield evenly spaced pairs.

    The first pair shows whether a header was read as data, and the last whether the two sides are still aligned.
    """
    pairs, passed = iter(split), 0
    for index in np.unique(np.linspace(0, len(split) - 1, _SAMPLES, dtype=int)).tolist():
        source, target = (side.lower() if lowercase else side for side in next(islice(pairs, index - passed, None)))
        (file, line), passed = split.origin(index), index + 1
        yield Sample(file=file, line=line, source=source, target=target)


def findings_in(corpus: Corpus, name: str) -> dict[str, Finding]:
    """Return the signs of bad data in one split, by their keys in ``HARMS``."""
    split, findings = corpus.splits()[name], dict[str, Finding]()
    if split.synthetic or (name == "val" and corpus.held_out.any()):  # held-out pairs are checked as training pairs
        return findings
    marks = marks_of(split)
    for kind, harm in HARMS.items():
        marked = (marks & BITS[kind]).astype(bool)
        if (count := int(marked.sum())) <= harm.chance * len(split):
            continue
        if kind == "misaligned":  # list only the first line of each stretch
            marked[1:] &= ~marked[:-1]
        lines = split.lines_of(np.flatnonzero(marked)[:LINES_SHOWN])
        serious = count >= harm.serious * len(split)
        message = f"{count:,} of the {len(split):,} {name} pairs {harm.predicate} ({describe_lines(lines)})."
        drop = f"drop them with --set data.drop_{kind}=true" if name == "train" else ""
        if remedy := ", or ".join(filter(None, (harm.remedy, drop))):
            message += f" {remedy[0].upper()}{remedy[1:]}."
        findings[kind] = Finding(count=count, lines=lines, serious=serious, message=message)
    return findings


def report_of(corpus: Corpus, lowercase: bool = False) -> CorpusReport:
    """Build the report. ``lowercase`` lowercases the sample pairs, as the tokenizer would."""

    def of(name: str, split: Split, **more: int) -> SplitReport:
        return SplitReport(
            files=split.files,
            pairs=len(split) + split.dropped.total(),
            kept=len(split),
            dropped=split.dropped,
            dropped_lines=split.dropped_lines,
            sha256=split.sha256,
            words=dict(zip(("source", "target"), map(Lengths.of, split.words()), strict=True)),
            notes=split.notes,
            samples=list(_samples(split, lowercase)),
            findings=findings_in(corpus, name),
            **more,
        )

    return CorpusReport(
        train=of("train", corpus.train, held_out=int(corpus.held_out.sum())),
        val=of("val", corpus.val),
        test=of("test", corpus.test) if corpus.test else None,
        overlap=corpus.overlap,
    )
