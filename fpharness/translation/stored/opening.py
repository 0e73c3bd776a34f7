"""Open a trained run's recipe, corpus and weights. ``tokenizers.py`` opens its tokenizer."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from textwrap import shorten

from torch import Tensor

from fpharness.errors import InputError, abridge, counted
from fpharness.observer import SILENT, Observer
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.checks.fingerprints import count_known
from fpharness.translation.data.corpus import EARLIER_RELEASES, Corpus, load_corpus
from fpharness.translation.data.downloads import Locator
from fpharness.translation.data.kept_pairs import find_kept_pairs, hash_inputs, keep_pairs
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.recipe.files import as_stored, parse_keys, read_keys, validate
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.score_warnings import score_warnings
from fpharness.translation.stored.checkpoints import Checkpoints, Snapshot, Tensors, layered
from fpharness.translation.stored.tokenizers import open_tokenizer
from fpharness.translation.training.pretrained.initial_model import InitialModel
from fpharness.translation.training.pretrained.lora import has_adapter


def recipe_of(run: RunFolder) -> Recipe:
    return validate(as_stored(read_keys(run.recipe_path)))


def last_used_recipe(run: RunFolder) -> Recipe:
    """Return the recipe that training last used, regardless of later edits to ``recipe.toml``."""
    return validate(as_stored(parse_keys(run.info().recipe, run.path)))


def corpus_of(run: RunFolder, settings: DataSettings, observer: Observer) -> Corpus:
    """Return exactly the pairs that the run began with, from the cache if they are there, and else from the files."""
    info, inputs = run.info(), hash_inputs(settings, Locator(settings, observer))
    kept = find_kept_pairs(info.corpus, inputs)
    try:
        corpus = load_corpus(settings, observer, kept=kept)
        _check_same_corpus(run, corpus.hashes())
    except InputError:
        if earlier := _as_an_earlier_release_read_it(run, settings, observer):
            return earlier
        if "train" in inputs and inputs == info.corpus_inputs and kept.keys() != inputs.keys():
            raise InputError(
                f"The data files of {run.path} are unchanged, but this release reads them differently, and the cache "
                "lacks the run's copy of the pairs. Set FPHARNESS_CACHE to the cache that it was trained with, or "
                "replay it once with the release that began it, which restores the copy."
            ) from None
        raise
    keep_pairs(corpus, {name: sha256 for name, sha256 in inputs.items() if name not in kept})
    return corpus


def _as_an_earlier_release_read_it(run: RunFolder, settings: DataSettings, observer: Observer) -> Corpus | None:
    for release in EARLIER_RELEASES:
        with suppress(InputError):
            corpus = load_corpus(settings, observer, release)
            _check_same_corpus(run, corpus.hashes())
            source, target = (shorten(side, 60, placeholder="...") for side in next(iter(corpus.train)))
            observer.note(
                f"Warning: {run.path} began under an earlier release, which read its files differently and may have "
                f"misread them. It keeps the pairs that it began with; the first is {source!r} and {target!r}. "
                "`fpharness check` shows what a new run would read."
            )
            return corpus
    return None


def _check_same_corpus(run: RunFolder, found: dict[str, str]) -> None:
    stored = run.info().corpus
    for split in stored | found:
        if stored.get(split) != found.get(split):
            raise InputError(
                f"The {split} data has changed since {run.path} began: its pairs had the SHA-256 "
                f"{stored.get(split, 'none')[:12]}, and now have {found.get(split, 'none')[:12]}. Name the original "
                f"files, or train on the new ones with --init-from {run.quoted}."
            )


def kept_initial_model(run: RunFolder, recipe: Recipe) -> InitialModel:
    """Return the run's own copy of the model that it was initialized from."""
    copy = RunFolder.open(run.initial_path) if run.initial_path.exists() else None
    if copy is None or (snapshot := next(Checkpoints(copy, SILENT, lazy=True).good("weights"), None)) is None:
        raise InputError(f"{run.initial_path} is missing or damaged. Copy the run folder again, or start a new run.")
    return InitialModel(open_tokenizer(copy, recipe), snapshot.tensors["weights"])


def with_base(run: RunFolder, recipe: Recipe, weights: Tensors) -> Tensors:
    """Return the full model's weights. A LoRA checkpoint holds only the adapter, so the base weights are added."""
    if not has_adapter(weights):
        return weights
    return layered(weights, kept_initial_model(run, recipe).weights_for(open_tokenizer(run, recipe)))


def weights_of(run: RunFolder, choice: str | None, recipe: Recipe, observer: Observer) -> tuple[Tensors, str]:
    """Return the full model's weights and a description of them. See ``checkpoint_weights`` for ``choice``."""
    weights, which = checkpoint_weights(run, choice, recipe, observer)
    return with_base(run, recipe, weights), which


def checkpoint_weights(run: RunFolder, choice: str | None, recipe: Recipe, observer: Observer) -> tuple[Tensors, str]:
    """Return the weights that ``choice`` names, and a description of them for the user.

    ``choice`` is ``best``, ``last`` or ``average:N``. If it is None, the recipe decides between the best weights, the
    last weights, and the average of the last validated checkpoints.
    """
    if count := checkpoints_to_average(choice):
        mean, updates = _mean_of(newest_checkpoints(run, count, observer))
        listed = f"update{'s' * (count > 1)} {abridge(updates, 20)}"
        return mean, f"the average of {counted(count, 'checkpoint')} ({listed})"
    checkpoints = Checkpoints(run, observer)
    last = next(checkpoints.good("weights"), None)
    if last is None:
        raise InputError(f"{run.path} has no whole checkpoint yet. To make one: {run.resume_command()}")
    progress, average = last.progress, recipe.validation.average
    choice = choice or (None if recipe.train.evaluate else "last")  # without validation, "best" may be stale
    if choice is None and recipe.validation.use_last and not checkpoints.failure.exists():
        choice = "last"
    attempts = [progress.best] if progress.best and choice != "last" else []
    if choice is None and average > 1:
        attempts = progress.validated[-average:]
    loaded = (last if n == progress.attempt else checkpoints.load(checkpoints.path_of(n), "weights") for n in attempts)
    mean, updates = _mean_of(filter(None, loaded))
    if not updates:
        return last.tensors["weights"], f"the last weights (update {progress.update})"
    if len(attempts) == 1:
        return mean, f"the best weights on validation (update {updates[0]})"
    return mean, f"the average of {len(updates)} checkpoints (updates {updates[0]} to {updates[-1]})"


def checkpoints_to_average(choice: str | None) -> int | None:
    """Return the N of ``average:N``, or None for another valid choice of checkpoint."""
    if choice in (None, "best", "last"):
        return None
    if not (match := re.fullmatch(r"average:([1-9][0-9]{0,8})", str(choice))):
        raise InputError(f"The checkpoint is 'best', 'last' or 'average:N', such as average:5, and not {choice!r}.")
    return int(match[1])


def newest_checkpoints(run: RunFolder, count: int, observer: Observer) -> list[Snapshot]:
    """Return the last ``count`` checkpoints in the order of training, or raise if the run keeps fewer."""
    newest: dict[int, Snapshot] = {}  # by update, since a skip can leave two checkpoints with the same weights
    for snapshot in Checkpoints(run, observer, lazy=True).good("weights"):
        newest.setdefault(snapshot.progress.update, snapshot)
        if len(newest) == count:
            return [*reversed(newest.values())]
    raise InputError(
        f"{run.path} keeps only {counted(len(newest), 'whole checkpoint')}, too few for average:{count}. Average "
        f"fewer, or train with --set train.keep_checkpoints={max(2, count)} and a lower train.checkpoint_every."
    )


def _mean_of(snapshots: Iterable[Snapshot]) -> tuple[Tensors, list[int]]:
    """Return the mean of the checkpoints' weights, and their updates. Only one of them is in memory at a time."""
    total: dict[str, Tensor] = {}
    updates = []
    for snapshot in snapshots:
        updates.append(snapshot.progress.update)
        for name, value in snapshot.tensors["weights"].items():
            total[name] = total[name] + value if name in total and value.is_floating_point() else value
    for name, value in total.items() if len(updates) > 1 else ():
        total[name] = value / len(updates) if value.is_floating_point() else value
    return total, updates


def overlap_with(run: RunFolder, sources: Sequence[str]) -> int:
    """Return how many of ``sources`` the run was trained on, or 0 if it has no fingerprints."""
    return count_known(run.intact(run.fingerprints_path), sources)


def doubts_about_score(run: RunFolder) -> list[str]:
    """Return the warnings about the score of the run's final test."""
    sources, references, hypotheses = (run.read_text(run.final_split, kind) for kind in ("src", "ref", "hyp"))
    return score_warnings(hypotheses, references, recipe_of(run).score, overlap_with(run, sources))
