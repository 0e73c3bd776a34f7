"""Warnings for BLEU scores that mislead: the wrong tokenizer, preprocessed text, or test data seen in training."""

from collections.abc import Iterator, Sequence

import regex  # unlike re, it can match Unicode scripts

from fpharness.translation.search.scoring import References, reference_sets
from fpharness.translation.search.settings import ScoreSettings

# Writing systems without spaces between words, and the tokenizer that suits each. Japanese comes first, since it
# also uses Chinese characters.
_UNSPACED = {
    "Japanese": (r"[\p{Hiragana}\p{Katakana}]", "char"),
    "Chinese": (r"\p{Han}", "zh"),
    **{name: (rf"\p{{{name}}}", "char") for name in ("Thai", "Lao", "Khmer", "Myanmar", "Tibetan")},
}
# Text counts as unspaced if over this share of its letters are in such a script. The threshold is low, because one such
# character says as much as several Latin letters.
_UNSPACED_SHARE = 0.1
_SUBWORDS = r"\S@@( |$)|(^| )\u2581|\S ##\w"  # subword-nmt, sentencepiece and WordPiece
# French puts a space before ? and !, so only a space before a period or a comma counts.
_TOKENIZED = r"[^.] [.,]( |$)(?!\.)| @-@ | &(apos|quot);"
_MARKED_SHARE = 0.25  # the share of lines that must match one of those two patterns
_OVERLAP_SHARE = 0.01  # less overlap is normal, since any two corpora share a few short sentences


def score_warnings(
    hypotheses: Sequence[str], references: References, settings: ScoreSettings, overlap: int = 0
) -> list[str]:
    """Return a message for each reason to doubt the score. ``overlap`` counts the sources seen in training.

    Before training there are no ``hypotheses``, and only the references are checked.
    """
    sets = reference_sets(references)
    found = [warning for lines in sets for warning in _unspaced("\n".join(lines), settings)][:1]
    found += _preprocessed(hypotheses, sets, settings)
    translated = (own for hypothesis, *own in zip(hypotheses, *sets, strict=False) if hypothesis.strip())
    if blank := sum(not "".join(own).strip() for own in translated):
        found.append(f"{blank:,} of the {len(sets[0]):,} sentences have only blank references, which lowers the score.")
    if overlap and overlap >= _OVERLAP_SHARE * len(sets[0]):
        found.append(
            f"{overlap:,} of the {len(sets[0]):,} scored sentences are also training sentences, and this overlap "
            "inflates the score. Take them out of the training data, or give `fpharness evaluate` other sentences "
            "with --src and --ref."
        )
    return found


def _unspaced(text: str, settings: ScoreSettings) -> Iterator[str]:
    letters = sum(map(str.isalpha, text))
    if settings.tokenize == "char" or (settings.tokenize == "none" and 5 * text.count(" ") > letters):
        return  # in the second case, the user has already split the text into words
    for name, (pattern, tokenizer) in _UNSPACED.items():
        if len(regex.findall(pattern, text)) > _UNSPACED_SHARE * letters:
            if settings.tokenize != tokenizer:
                yield (
                    f"The references are in {name}, which the {settings.tokenize} tokenizer cannot split into words, "
                    f"so BLEU means little. Score with --set score.tokenize={tokenizer}, or use chrF."
                )
            return


def _texts_with(pattern: str, hypotheses: Sequence[str], sets: list[Sequence[str]]) -> str:
    """Return the names of the texts that have ``pattern`` in many lines, such as "references", or an empty string."""
    search = regex.compile(pattern).search
    return " and ".join(
        name
        for name, texts in (("translations", [hypotheses]), ("references", sets))
        if any(sum(bool(search(line)) for line in lines) > _MARKED_SHARE * len(lines) for lines in texts)
    )


def _preprocessed(hypotheses: Sequence[str], sets: list[Sequence[str]], settings: ScoreSettings) -> Iterator[str]:
    if which := _texts_with(_SUBWORDS, hypotheses, sets):
        yield (
            f"The {which} are split into subwords, so BLEU counts pieces, not words. "
            "Join the pieces and detokenize, in the training data too: fpharness makes its own subwords."
        )
    elif settings.tokenize != "none" and (which := _texts_with(_TOKENIZED, hypotheses, sets)):
        yield (
            f"The {which} look tokenized, with spaces before periods and commas, so BLEU cannot be compared with "
            "published sacreBLEU scores. Detokenize the corpus, or score it as it is with --set score.tokenize=none."
        )
