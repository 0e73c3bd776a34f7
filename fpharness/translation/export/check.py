"""Checks an export by running it on held-out text, and comparing its translations and loss with our own in FP32."""

from importlib.metadata import version

from fpharness.compare.results.result import HeldOutLoss
from fpharness.compare.verdicts.inference import judge_inference
from fpharness.errors import RunError
from fpharness.json_record import JsonRecord
from fpharness.observer import SILENT, Observer
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.text import clean
from fpharness.translation.export.served import Served
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine
from fpharness.translation.search.likelihood import encode_pairs, pair_losses
from fpharness.translation.search.scoring import score
from fpharness.translation.search.settings import ScoreSettings

_MAX_SENTENCES = 500
# In FP32, two runtimes only disagree where two tokens are nearly tied, which is rare. If the share of identical
# translations is below the first limit we warn, and below the second we conclude that the export is broken.
_WARN_BELOW, _FAIL_BELOW = 0.99, 0.9


class Agreement(JsonRecord):
    """How closely the export's greedy translations match ours in FP32."""

    runtime: str
    sentences: int
    identical: int
    bleu: float
    our_bleu: float

    def describe(self) -> str:
        return (
            f"In {self.runtime}, {self.identical} of {self.sentences} held-out sentences "
            f"({self.identical / self.sentences:.1%}) get the same greedy translation as from fpharness in fp32. "
            f"BLEU on them is {self.bleu:.2f}, against {self.our_bleu:.2f}."
        )


class Check:
    """Compares an export with our model. Our model runs first, so that it can be freed before the export loads."""

    def __init__(self, run: RunFolder, engine: Engine, recipe: Recipe, observer: Observer) -> None:
        sources, references = (run.read_text(run.final_split, kind) for kind in ("src", "ref"))
        if recipe.tokenizer.lowercase:
            references = [line.lower() for line in references]
        pairs = [pair for pair in zip(sources, references, strict=False) if engine.tags.split(clean(pair[0]))[1]]
        pairs = pairs[:_MAX_SENTENCES]
        if not pairs:
            raise RunError(f"{run.path} has no held-out text to check an export on. Copy the run folder again.")
        self._sources, self._references = map(list, zip(*pairs, strict=True))
        self._scoring, self._observer = ScoreSettings(tokenize=recipe.score.tokenize), observer
        engine.enforced_tags = []  # a test set without tags is still good enough to compare two runtimes
        self._ours, self._ids = engine.translate(self._sources), encode_pairs(engine, pairs, SILENT)
        self._losses, self._tokens = pair_losses(engine, pairs, SILENT)

    def judge(self, served: Served, margin: float) -> HeldOutLoss:
        return judge_inference(self._losses, served.losses(self._ids), self._tokens, margin)

    def compare(self, served: Served, runtime: str, precision: str) -> tuple[Agreement, list[str]]:
        """Return the agreement and any warnings. Raise an error if an FP32 export is clearly broken."""
        theirs = served.translate(self._sources, self._observer)
        different = [(ours, other) for ours, other in zip(self._ours, theirs, strict=True) if ours != other]
        bleu, our_bleu = (score(lines, self._references, self._scoring).bleu for lines in (theirs, self._ours))
        agreement = Agreement(
            runtime=f"{runtime} {version(runtime)}",
            sentences=len(theirs),
            identical=len(theirs) - len(different),
            bleu=bleu,
            our_bleu=our_bleu,
        )
        return agreement, _agreement_warnings(agreement, different, precision)


def _agreement_warnings(agreement: Agreement, different: list[tuple[str, str]], precision: str) -> list[str]:
    if precision != "fp32":
        bleu_change = agreement.bleu - agreement.our_bleu
        if bleu_change >= -1 and len(different) <= agreement.identical:
            return []
        return [
            f"{precision} changes {len(different)} of {agreement.sentences} translations, and BLEU by "
            f"{bleu_change:+.1f}. Read some before you serve it, or choose a higher --precision."
        ]
    if agreement.identical >= _WARN_BELOW * agreement.sentences:
        return []
    # An untrained model emits bytes that are not valid UTF-8, which each library replaces differently. Ignore those.
    readable = [pair for pair in different if "\ufffd" not in pair[0]]
    example = "For example, fpharness gives {!r}, and the export gives {!r}.".format(*(readable or different)[0])
    if len(readable) > max(1, (1 - _FAIL_BELOW) * agreement.sentences):
        raise RunError(
            f"The export failed its check, and was not kept. {agreement.describe()} {example} "
            f"Try another --format, or another version of {agreement.runtime.split()[0]}."
        )
    return [f"In fp32, at least {_WARN_BELOW:.0%} of the translations should be the same. {example}"]
