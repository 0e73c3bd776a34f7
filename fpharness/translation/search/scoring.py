"""Computes BLEU and chrF with sacrebleu, each with the signature that says how it was computed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import compress
from typing import Any, cast

from sacrebleu.metrics import BLEU, CHRF

from fpharness.compare.verdicts.bleu import bleu_with
from fpharness.errors import InputError
from fpharness.run.files.summary import Scores
from fpharness.translation.search.settings import ScoreSettings

# One reference for each hypothesis, or several such lists, as sacrebleu takes them.
References = Sequence[str] | Sequence[Sequence[str]]

LABELS = {
    "bleu": "BLEU (sacreBLEU, cased)",
    "chrf": "chrF",
    "chrf++": "chrF++",
    "bleu_moses_lc": "BLEU (lowercased, Moses-tokenized)",
    "bleu_intl_lc": "BLEU (lowercased, intl tokenizer)",
    "bleu_moses_split": "BLEU (cased, Moses-tokenized, compounds split)",
}


def moses_lowercase(lines: Sequence[str], language: str) -> list[str]:
    """Lowercase, normalize and then tokenize, which is how Multi30k's tokenized references were made."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer  # slow to import

    normalizer, tokenizer = MosesPunctNormalizer(language), MosesTokenizer(language)
    return [tokenizer.tokenize(normalizer.normalize(line.lower()), return_str=True) for line in lines]


def moses_split(lines: Sequence[str], language: str) -> list[str]:
    """Tokenize, then make a token of each hyphen inside a word, as Vaswani et al. (2017) scored WMT14."""
    from sacremoses import MosesTokenizer

    tokenize = MosesTokenizer(language).tokenize
    return [re.sub(r"(\S)-(\S)", r"\1 @-@ \2", tokenize(line, return_str=True)) for line in lines]


def reference_sets(references: References) -> list[Sequence[str]]:
    return [cast(Sequence[str], references)] if all(isinstance(item, str) for item in references) else [*references]


@dataclass(frozen=True)
class Metric:
    scorer: BLEU | CHRF
    prepare: Callable[[Sequence[str]], list[str]] = list  # preprocesses the text for sacrebleu
    detail: str = ""  # describes that preprocessing in the signature


def _metric(name: str, settings: ScoreSettings) -> Metric:
    if name.startswith("chrf"):
        return Metric(CHRF(word_order=name.count("+")))
    if name == "bleu":
        return Metric(bleu_with(settings.tokenize))
    if name == "bleu_intl_lc":
        return Metric(bleu_with("intl", lowercase=True))
    split = name == "bleu_moses_split"
    return Metric(
        bleu_with("none", lowercase=not split),
        partial(moses_split if split else moses_lowercase, language=settings.language),
        f"|pretok:sacremoses-{version('sacremoses')}-{settings.language}{'-split' if split else ''}",
    )


def metrics_of(settings: ScoreSettings) -> dict[str, Metric]:
    """Return the metrics by name. This raises if the tokenizer cannot be loaded, so call it before any long work."""
    return {name: _metric(name, settings) for name in ("bleu", "chrf", *settings.metrics)}


def by_direction(tags: Sequence[str], texts: Sequence[Sequence[str]]) -> dict[str, list[list[str]]]:
    """Return the lines of each text that belong to each tag, or nothing if all lines have the same tag."""
    distinct = dict.fromkeys(tags) if len({*tags}) > 1 else {}
    return {tag: [[*compress(lines, (own == tag for own in tags))] for lines in texts] for tag in distinct}


def direction_name(tag: str) -> str:
    return tag or "(no tag)"


def score(
    hypotheses: Sequence[str], references: References, settings: ScoreSettings, tags: Sequence[str] = ()
) -> Scores:
    """Score the translations. If ``tags`` gives their sources different tags, also score each tag separately."""
    texts = [hypotheses, *reference_sets(references)]
    if len({len(lines) for lines in texts}) > 1:  # sacrebleu would stop at the end of the shortest
        raise InputError(
            f"There are {len(hypotheses):,} translations, and a list of references needs one line for each."
        )
    fields: dict[str, Any] = {"signatures": {}}
    for name, metric in metrics_of(settings).items():
        ours, *theirs = map(metric.prepare, texts)
        fields[name] = metric.scorer.corpus_score(ours, theirs).score
        fields["signatures"][name] = f"{metric.scorer.get_signature()}{metric.detail}"
    for tag, (ours, *theirs) in by_direction(tags, texts).items():
        own = score(ours, theirs, settings).model_copy(update={"sentences": len(ours)})
        fields.setdefault("directions", {})[tag] = own
    return Scores(**fields)
