"""Whether an export, in its own runtime, translates held-out text as we do, and with what loss."""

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

SENTENCES = 500
# In FP32 only a near tie can part the two outputs, which is rare. Many more differences mean another model.
_EXPECTED, _LEAST = 0.99, 0.9


class Agreement(JsonRecord):
    """Between the export's greedy translations and ours in FP32."""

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
    """Holds our own translations, so that our model need not stay in memory beside the export."""

    def __init__(self, run: RunFolder, engine: Engine, recipe: Recipe, observer: Observer) -> None:
        sources, references = (run.read_text(run.final_split, kind) for kind in ("src", "ref"))
        if recipe.tokenizer.lowercase:
            references = [line.lower() for line in references]
        pairs = [pair for pair in zip(sources, references, strict=False) if clean(pair[0])][:SENTENCES]
        if not pairs:
            raise RunError(f"{run.path} has no held-out text to check an export on. Copy the run folder again.")
        self._sources, self._references = map(list, zip(*pairs, strict=True))
        self._scoring, self._observer = ScoreSettings(tokenize=recipe.score.tokenize), observer
        self._ours, self._ids = engine.translate(self._sources), encode_pairs(engine, pairs, SILENT)
        self._losses, self._tokens = pair_losses(engine, pairs, SILENT)

    def judge(self, served: Served, margin: float) -> HeldOutLoss:
        return judge_inference(self._losses, served.losses(self._ids), self._tokens, margin)

    def compare(self, served: Served, runtime: str, precision: str) -> tuple[Agreement, list[str]]:
        """The agreement and any warnings. An export that is plainly another model is an error."""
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
        return agreement, _judge(agreement, different, precision)


def _judge(agreement: Agreement, different: list[tuple[str, str]], precision: str) -> list[str]:
    if precision != "fp32":
        lost = agreement.our_bleu - agreement.bleu
        if lost > 1 or len(different) > agreement.identical:
            return [
                f"{precision} changes {len(different)} of {agreement.sentences} translations, and BLEU by "
                f"{-lost:+.1f}. Read some before you serve it, or choose a wider --precision."
            ]
        return []
    if agreement.identical >= _EXPECTED * agreement.sentences:
        return []
    # An untrained model writes bytes that are not UTF-8, and each library marks those in its own way.
    readable = [pair for pair in different if "\ufffd" not in pair[0]]
    example = "Where we write {!r}, it writes {!r}.".format(*(readable or different)[0])
    if len(readable) > max(1, (1 - _LEAST) * agreement.sentences):
        raise RunError(
            f"The export failed its check, and was not kept. {agreement.describe()} {example} "
            f"Try another --format, or another version of {agreement.runtime.split()[0]}."
        )
    return [f"In fp32, at least {_EXPECTED:.0%} of the translations should be the same. {example}"]
