"""Load a trained run for translation, as an ``Engine`` or as the public ``Translator``."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from fpharness.errors import InputError
from fpharness.machine.devices import choose_device
from fpharness.machine.memory import require_memory
from fpharness.numerics.modes import find_mode
from fpharness.observer import Observer
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.recipe.files import LAYER, Keys, changed, keys_of, override, validate
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine
from fpharness.translation.search.likelihood import log_probabilities
from fpharness.translation.search.results import Translation
from fpharness.translation.search.settings import Sampling
from fpharness.translation.stored.checkpoints import Tensors
from fpharness.translation.stored.lookup import Model, find_model, recipe_for
from fpharness.translation.stored.opening import recipe_of, weights_of
from fpharness.translation.stored.tokenizers import open_tokenizer
from fpharness.translation.stored.trust import require_consent
from fpharness.translation.training.pretrained.loading import fetch, load_pretrained, model_for

_PLAN_KEYS = ("precision.mode", "precision.target", LAYER)  # the first prefix covers precision.modes too


def build_engine(
    recipe: Recipe, tokenizer: BaseTokenizer, weights: Tensors, device: torch.device, share: bool = False
) -> Engine:
    """Build the model and its search engine. With ``share``, a pretrained model uses ``weights`` without a copy.

    The caller must then keep ``weights`` alive and unchanged for as long as it uses the engine.
    """
    if not recipe.model.pretrained and recipe.model.parameter_count(0) > sum(w.numel() for w in weights.values()):
        raise InputError("The checkpoint does not fit the model in recipe.toml, which is larger. Restore that file.")
    with torch.random.fork_rng([]):
        model = model_for(recipe, tokenizer)
    count = sum(param.numel() for param in model.parameters())
    if recipe.model.pretrained and not share:
        size = sum(param.nbytes for param in model.parameters())
        require_memory(size, f"A model of {count:,} parameters", recipe.model.how_to_shrink)
    try:
        load_pretrained(model, weights, share) if recipe.model.pretrained else model.load_state_dict(weights)
    except (RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[:2][-1].strip()
        raise InputError(f"The checkpoint does not fit the model in recipe.toml. {cause}") from None
    return Engine(model.to(device), tokenizer, recipe.search, recipe.precision.in_phase(-1), recipe.tags)


def _precision_changes(recipe: Recipe, precision: str | None, device: torch.device, observer: Observer) -> Keys:
    """Return the recipe keys that make the run translate in ``precision``.

    Asking for the run's own half-precision mode changes nothing. Any other request also clears the per-layer modes. The
    target GPU is kept only if it supports the requested mode.
    """
    trained, plan = recipe.precision, recipe.precision.plan
    if precision is None and plan.tf32 and device.type == "cpu":
        observer.note("This run was trained in tf32, which a CPU lacks. Using fp32 in its place.")
        keys = {"precision.mode": trained.mode} | {LAYER + pattern: mode for pattern, mode in trained.layers.items()}
        return {key: "fp32" if mode == "tf32" else mode for key, mode in keys.items()}
    if precision is None or (
        (mode := find_mode(precision, trained.modes)) in (plan.mode, plan.mode.forward) and mode.half
    ):
        return {}
    target = plan.target
    stays = target is not None and mode.name in target.modes
    return {"precision.mode": mode.name, "precision.layers": None} | ({} if stays else {"precision.target": None})


def load_engine(
    run: Model,
    recipe: Recipe,
    observer: Observer,
    *,
    checkpoint: str | None = None,
    precision: str | None = None,
    layers: Keys | None = None,
    device: str | None = None,
    beam_size: int | None = None,
    batch_size: int | None = None,
    split_sentences: bool = False,
    ensemble: Sequence[Path | str] = (),
    trust_code: bool = False,
) -> tuple[Engine, str]:
    """Return an engine and a description of its weights. By default, it translates as the run's final test did."""
    place = choose_device(device)
    search = {"beam_size": beam_size, "batch_size": batch_size, "split_sentences": split_sentences or None}
    search_keys = {f"search.{key}": value for key, value in search.items() if value is not None}
    recipe = changed(recipe.in_phase(-1), search_keys)
    # Validate only the precision keys. Training refuses some combinations, such as fp16-lean with LAMB, that are fine
    # for translation.
    keys = {key: value for key, value in keys_of(recipe).items() if key.startswith(_PLAN_KEYS)}
    keys = override(override(keys, _precision_changes(recipe, precision, place, observer)), layers or {})
    recipe = recipe.model_copy(update={"precision": validate(keys).precision})
    if isinstance(run, RunFolder):
        require_consent(recipe, run, trust_code)
        weights, which = weights_of(run, checkpoint, recipe, observer)
        tokenizer = open_tokenizer(run, recipe)
    elif checkpoint is not None:
        raise InputError(f"{run.path} is a pretrained model, which has no checkpoints. Leave out --checkpoint.")
    else:
        (tokenizer, weights), which = fetch(recipe, observer), "the pretrained weights"
    engine = build_engine(recipe, tokenizer, weights, place, share=not isinstance(run, RunFolder))
    engine.enforced_tags = [engine.tags]
    if not ensemble:
        return engine, which
    options: Keys = {"checkpoint": checkpoint, "precision": precision, "layers": layers, "device": device}
    others = []
    for folder in map(RunFolder.open, ensemble):
        others.append(load_engine(folder, recipe_of(folder), observer, **options, trust_code=trust_code)[0])
        _require_same_tokenizer(run, tokenizer, folder, others[-1].tokenizer)
    engine.join(others)
    return engine, f"an ensemble of {1 + len(others)} runs"


def _require_same_tokenizer(run: Model, ours: BaseTokenizer, other: RunFolder, theirs: BaseTokenizer) -> None:
    if (ours.identity, ours.vocabulary) != (theirs.identity, theirs.vocabulary):
        remedy = "from one model"
        if isinstance(run, RunFolder) and isinstance(ours, Tokenizer):
            remedy = f"with --set tokenizer.model={run.tokenizer_path}"
        raise InputError(
            f"{other.path} has another tokenizer than {run.path}, and an ensemble's runs must share one. "
            f"Train its runs {remedy}."
        )
    if ours.source_prefix != theirs.source_prefix:
        raise InputError(f"{other.path} has another data.source_prefix than {run.path}, so they cannot be an ensemble.")


def _listed(lines: Iterable[str], method: str) -> list[str]:
    if isinstance(lines, str):
        raise TypeError(f"{method} takes a list of lines, not one string")
    return [*lines]


class _LoggingObserver(Observer):
    def note(self, message: str) -> None:
        logging.getLogger("fpharness").warning("%s", message)


class Translator:
    """A trained run, ready to translate: ``Translator.load("runs/demo").translate(["The dog sees a cat."])``."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @classmethod
    def load(
        cls,
        run: Path | str,
        *,
        checkpoint: str | None = None,
        precision: str | None = None,
        device: str | None = None,
        beam_size: int | None = None,
        batch_size: int | None = None,
        split_sentences: bool = False,
        ensemble: Path | str | Sequence[Path | str] = (),
        trust_code: bool = False,
    ) -> "Translator":
        """Open a run or a pretrained model. The options and their defaults are those of ``fpharness translate``."""
        model = find_model(Path(run))
        engine, _ = load_engine(
            model,
            recipe_for(model, {}),
            _LoggingObserver(),
            checkpoint=checkpoint,
            precision=precision,
            device=device and str(device),
            beam_size=beam_size,
            batch_size=batch_size,
            split_sentences=split_sentences,
            ensemble=[ensemble] if isinstance(ensemble, Path | str) else ensemble,
            trust_code=trust_code,
        )
        return cls(engine)

    def translate(
        self,
        lines: Iterable[str],
        *,
        sample: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> list[str]:
        """Return one translation for each line, in order. Warnings go to the ``fpharness`` logger.

        A sampled translation depends on the seed, on the line and on its position in ``lines``.
        """
        sampling = Sampling.chosen(sample, temperature, top_k, seed)
        return self._engine.translate(_listed(lines, "translate"), _LoggingObserver(), sampling=sampling)

    def n_best(
        self,
        lines: Iterable[str],
        n: int,
        *,
        sample: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> list[list[Translation]]:
        """Return each line's ``n`` best translations with their scores, or ``n`` samples. A blank line gets none."""
        sampling = Sampling.chosen(sample, temperature, top_k, seed)
        return self._engine.n_best(_listed(lines, "n_best"), n, _LoggingObserver(), sampling=sampling)

    def score(self, sources: Iterable[str], targets: Iterable[str]) -> list[float]:
        """Return the log-probability of each target as the translation of its source."""
        sources, targets = _listed(sources, "score"), _listed(targets, "score")
        if len(sources) != len(targets):
            raise InputError(f"There are {len(sources):,} sources and {len(targets):,} targets. Give one for each.")
        scores = log_probabilities(self._engine, [*zip(sources, targets, strict=True)], _LoggingObserver())
        return [value for value, _ in scores]
