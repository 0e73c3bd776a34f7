"""Computes BLEU and chrF with sacrebleu, each with the signature that says how it was computed."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import cast

from sacrebleu.metrics import BLEU, CHRF

from fpharness.errors import InputError
from fpharness.run.files.summary import Scores
from fpharness.translation.search.settings import ScoreSettings

# One reference for each hypothesis, or several such lists, as sacrebleu takes them.
References = Sequence[str] | Sequence[Sequence[str]]

LABELS = {
    "bleu": "BLEU (sacreBLEU, cased)",
    "chrf": "chrF",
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


def score(hypotheses: Sequence[str], references: References, settings: ScoreSettings) -> Scores:
    texts = [hypotheses, *reference_sets(references)]
    if len({len(lines) for lines in texts}) > 1:  # sacrebleu would stop at the end of the shortest
        raise InputError(
            f"There are {len(hypotheses):,} translations, and a list of references needs one line for each."
        )
    scores, signatures = {}, {}
    for name in ("bleu", "chrf", *settings.metrics):
        prepared, detail = texts, ""
        metric: BLEU | CHRF = CHRF() if name == "chrf" else BLEU(tokenize=settings.tokenize, force=True)
        if name == "bleu_intl_lc":
            metric = BLEU(lowercase=True, tokenize="intl", force=True)
        elif name.startswith("bleu_moses"):
            split = name == "bleu_moses_split"
            metric = BLEU(lowercase=not split, tokenize="none", force=True)
            prepared = [(moses_split if split else moses_lowercase)(lines, settings.language) for lines in texts]
            detail = f"|pretok:sacremoses-{version('sacremoses')}-{settings.language}{'-split' if split else ''}"
        scores[name] = metric.corpus_score(prepared[0], prepared[1:]).score
        signatures[name] = f"{metric.get_signature()}{detail}"
    return Scores(**scores, signatures=signatures)
