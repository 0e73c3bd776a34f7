"""BLEU and chrF, by sacrebleu, each with the signature that says how it was computed."""

from collections.abc import Sequence
from importlib.metadata import version

from sacrebleu.metrics import BLEU, CHRF

from fpharness.json_record import JsonRecord
from fpharness.translation.settings import ScoreSettings

LABELS = {
    "bleu": "BLEU (sacreBLEU, cased)",
    "chrf": "chrF",
    "bleu_moses_lc": "BLEU (lowercased, Moses-tokenized)",
    "bleu_intl_lc": "BLEU (lowercased, intl tokenizer)",
}


class Scores(JsonRecord):
    bleu: float
    chrf: float
    bleu_moses_lc: float | None = None  # these two only if score.metrics names them
    bleu_intl_lc: float | None = None
    signatures: dict[str, str]  # of each metric that was computed

    def of(self, metric: str) -> float:
        """The score by one of the metrics that were computed."""
        return getattr(self, metric)


def moses_lowercase(lines: Sequence[str], language: str) -> list[str]:
    """Lowercase, normalise, then tokenize: the order in which Multi30k's tokenized references were made."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer  # slow to import

    normalizer, tokenizer = MosesPunctNormalizer(language), MosesTokenizer(language)
    return [tokenizer.tokenize(normalizer.normalize(line.lower()), return_str=True) for line in lines]


def score(hypotheses: Sequence[str], references: Sequence[str], settings: ScoreSettings) -> Scores:
    scores, signatures = {}, {}
    for name in ("bleu", "chrf", *settings.metrics):
        texts, detail = (hypotheses, references), ""
        metric: BLEU | CHRF = CHRF() if name == "chrf" else BLEU(tokenize=settings.tokenize, force=True)
        if name == "bleu_intl_lc":
            metric = BLEU(lowercase=True, tokenize="intl", force=True)
        elif name == "bleu_moses_lc":
            metric = BLEU(lowercase=True, tokenize="none", force=True)
            texts = moses_lowercase(hypotheses, settings.language), moses_lowercase(references, settings.language)
            detail = f"|pretok:sacremoses-{version('sacremoses')}-{settings.language}"
        scores[name] = metric.corpus_score(list(texts[0]), [list(texts[1])]).score
        signatures[name] = f"{metric.get_signature()}{detail}"
    return Scores(**scores, signatures=signatures)
