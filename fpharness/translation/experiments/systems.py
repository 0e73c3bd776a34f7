"""The systems that ``evaluate`` scores, which are runs and pretrained models, and the test set that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, compress
from pathlib import Path

from fpharness.errors import InputError, counted
from fpharness.observer import Observer
from fpharness.run.files.folder import RunFolder, distinct_names
from fpharness.translation.data.formats.readers import read_aligned
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.text import clean
from fpharness.translation.recipe.files import Keys
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.score_warnings import score_warnings
from fpharness.translation.search.scoring import metrics_of
from fpharness.translation.search.settings import ScoreSettings
from fpharness.translation.search.tags import Tags
from fpharness.translation.stored.lookup import PRETRAINED_KEYS, READING_KEYS, Model, find_model, recipe_for
from fpharness.translation.stored.opening import overlap_with
from fpharness.translation.stored.tokenizers import open_tokenizer
from fpharness.translation.stored.trust import require_consent
from fpharness.translation.training.pretrained.loading import fetch_tokenizer


@dataclass(frozen=True)
class EvaluationSet:
    name: str
    sources: list[str]
    references: list[list[str]]  # one list of lines per reference file

    @classmethod
    def of_run(cls, run: RunFolder) -> "EvaluationSet":
        name = "the run's test set" if run.final_split == "test" else "the validation set, as the run has no test set"
        return cls(name, run.read_text(run.final_split, "src"), [run.read_text(run.final_split, "ref")])

    @classmethod
    def read(cls, src: str, refs: tuple[str, ...], settings: DataSettings, observer: Observer) -> "EvaluationSet":
        tables = [list(read_aligned(src, ref, settings, observer.note)) for ref in refs]
        # The reader drops trailing pairs that are blank on both sides, so the tables can differ in length.
        longest = max(tables, key=len)
        if not longest:
            raise InputError(f"{src} is empty, so there is nothing to score.")
        references = [[row.target for row in rows] + [""] * (len(longest) - len(rows)) for rows in tables]
        return cls(src, [row.source for row in longest], references)

    def without_blank_sources(self) -> "EvaluationSet":
        keep = [bool(source.strip()) for source in self.sources]
        if not any(keep):
            raise InputError(f"{self.name} has only blank sources, so there is nothing to score.")
        references = [list(compress(lines, keep)) for lines in self.references]
        return EvaluationSet(self.name, list(compress(self.sources, keep)), references)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Return each source with each of its references, one reference file after the other."""
        return [pair for lines in self.references for pair in zip(self.sources, lines, strict=True)]

    def __str__(self) -> str:
        several = f", each with {len(self.references)} references" if len(self.references) > 1 else ""
        return f"{self.name} ({counted(len(self.sources), 'sentence')}{several})"


@dataclass(frozen=True)
class System:
    name: str
    model: Model
    recipe: Recipe
    tags: Tags

    @property
    def run(self) -> RunFolder | None:
        return self.model if isinstance(self.model, RunFolder) else None

    def doubts(
        self, sources: Sequence[str], hypotheses: Sequence[str], test: EvaluationSet, settings: ScoreSettings
    ) -> list[str]:
        """Return the warnings about this system's scores."""
        return score_warnings(hypotheses, test.references, settings, overlap_with(self.run, sources) if self.run else 0)


def open_systems(
    paths: Sequence[Path], shared: Keys, own: Mapping[Path, Keys], trust_code: bool, observer: Observer
) -> list[System]:
    """Open each system without its weights. The ``shared`` keys apply to all, and ``own`` has each system's own keys.

    A run keeps the source prefix and the languages that it was trained with. So if the systems include pretrained
    models, a ``shared`` prefix or language applies only to the pretrained models.
    """
    if unknown := [path for path in own if path not in paths]:
        raise InputError(f"--set-for names {unknown[0]}, which is not one of: {', '.join(map(str, paths))}.")
    if common := [key for keys in own.values() for key in keys if key.startswith(("score.", *READING_KEYS))]:
        raise InputError(f"{common[0]} must be the same for all systems. Give it to --set, and not to --set-for.")
    models = [*map(find_model, paths)]
    only_runs = all(isinstance(model, RunFolder) for model in models)
    for_runs = {key: value for key, value in shared.items() if only_runs or key not in PRETRAINED_KEYS}
    systems = []
    for name, model in zip(distinct_names(paths), models, strict=True):
        recipe = recipe_for(model, (for_runs if isinstance(model, RunFolder) else shared) | own.get(model.path, {}))
        if isinstance(model, RunFolder):
            require_consent(recipe, model, trust_code)
            tokenizer = open_tokenizer(model, recipe)
        else:
            tokenizer = fetch_tokenizer(recipe, observer)
        systems.append(System(name, model, recipe, Tags.of_model(recipe.tags, tokenizer)))
    return systems


def shared_scoring(systems: Sequence[System]) -> ScoreSettings:
    """Return one set of scoring settings, with every metric that any run names. Raise if the runs conflict."""
    runs = [system for system in systems if system.run] or systems
    with_moses = [system for system in runs if any("moses" in name for name in system.recipe.score.metrics)]
    for key, users in (("tokenize", runs), ("language", with_moses)):
        for a, b in combinations(users, 2):
            if (ours := getattr(a.recipe.score, key)) != (theirs := getattr(b.recipe.score, key)):
                raise InputError(
                    f"{a.name} is scored with score.{key} = {ours}, and {b.name} with {theirs}, so their scores "
                    f"cannot be compared. Choose one for all, as in --set score.{key}={ours}."
                )
    metrics = tuple(dict.fromkeys(name for system in runs for name in system.recipe.score.metrics))
    settings = (with_moses or runs)[0].recipe.score.model_copy(update={"metrics": metrics})
    metrics_of(settings)  # a tokenizer that is not installed must fail before the translating starts
    return settings


def shared_test_set(systems: Sequence[System]) -> EvaluationSet:
    """Return the test set of the runs. Raise unless they all have the same one, apart from its tags."""
    tests = [(system, EvaluationSet.of_run(system.run)) for system in systems if system.run]
    if not tests:
        raise InputError(f"{systems[0].model.path} has no test set of its own. Give one with --src FILE --ref FILE.")
    tags = _all_tags(systems)
    texts = [([tags.split(line)[1] for line in test.sources], test.references) for _, test in tests]
    for (system, test), text in zip(tests, texts, strict=True):
        if text != texts[0]:
            raise InputError(
                f"{tests[0][0].name} and {system.name} were scored on different sentences "
                f"({len(texts[0][0]):,} and {len(test.sources):,}), so their scores cannot be compared. "
                "Give one test set for all with --src FILE --ref FILE."
            )
    test = max((test for _, test in tests), key=lambda test: sum(map(len, test.sources)))  # the one with the tags
    if len(systems) > 1:
        return replace(test, name=test.name.replace("run's", "runs'").replace("run has", "runs have"))
    return test


def _all_tags(systems: Sequence[System]) -> Tags:
    return Tags(tag for system in systems for tag in system.tags.known)


def tags_in(test: EvaluationSet, systems: Sequence[System]) -> list[str]:
    """Return each source's tag, or an empty string if the source has no tag that any system knows."""
    return _all_tags(systems).of_lines(test.sources)


def sources_for(system: System, test: EvaluationSet, tags: Sequence[str], observer: Observer) -> list[str]:
    """Return the sources for this system, without the tags that only other systems know.

    This system would otherwise translate those tags as text.
    """
    foreign = Tags(() if system.tags.required else (tag for tag in tags if tag not in system.tags.known))
    if foreign.known:
        observer.note(f"{system.name} gets the sources without {', '.join(foreign.known)}, which it does not know.")
    sources = [foreign.split(clean(line))[1] for line in test.sources]
    try:
        system.tags.check(sources)
    except InputError as error:
        raise InputError(f"{system.name} cannot translate {test.name}. {error}") from None
    return sources
