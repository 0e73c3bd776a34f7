"""Opening a run to translate with it."""

import logging
from collections.abc import Iterable
from pathlib import Path

import torch

from fpharness.data.tokenizer import Tokenizer
from fpharness.errors import InputError
from fpharness.machine.devices import choose_device
from fpharness.models.build import build_model
from fpharness.numerics.modes import find_mode
from fpharness.observer import Observer
from fpharness.recipe.files import LAYER, Keys, changed, keys_of, override, validate
from fpharness.recipe.schema import Recipe
from fpharness.run.checkpoints import Checkpoints, Tensors
from fpharness.run.folder import RunFolder
from fpharness.run.trust import require_consent
from fpharness.translation.engine import Engine


def build_engine(recipe: Recipe, tokenizer: Tokenizer, weights: Tensors, device: torch.device) -> Engine:
    if recipe.model.parameter_count(0) > sum(weight.numel() for weight in weights.values()):
        raise InputError("The checkpoint does not fit the model in recipe.toml, which is larger. Restore that file.")
    with torch.random.fork_rng([]):
        model = build_model(recipe.model, tokenizer.vocabulary.size, tokenizer.vocabulary.pad)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The checkpoint does not fit the model in recipe.toml. {str(error).splitlines()[1].strip()}"
        ) from None
    return Engine(model.to(device), tokenizer, recipe.search, recipe.precision.mode, recipe.precision.layers)


def _precision_changes(recipe: Recipe, precision: str | None, device: torch.device, observer: Observer) -> Keys:
    """A precision that is asked for holds for the whole model, unless it is the run's own half one."""
    trained = recipe.precision
    if precision is None and trained.plan.tf32 and device.type == "cpu":
        observer.note("This run was trained in tf32, which a CPU lacks. Using fp32 in its place.")
        keys = {"precision.mode": trained.mode} | {LAYER + pattern: mode for pattern, mode in trained.layers.items()}
        return {key: "fp32" if mode == "tf32" else mode for key, mode in keys.items()}
    if precision is None or ((mode := find_mode(precision)).name == trained.mode and mode.half):
        return {}
    return {"precision.mode": mode.name, "precision.layers": None}


def load_engine(
    run: RunFolder,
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
    trust_code: bool = False,
) -> tuple[Engine, str]:
    """The run's model as its final test used it, unless told otherwise; and words that say which weights those are."""
    place = choose_device(device)
    require_consent(recipe, run, trust_code)
    if checkpoint not in (None, "best", "last"):
        raise InputError(f"checkpoint is 'best' or 'last', not {checkpoint!r}.")
    search = {"beam_size": beam_size, "batch_size": batch_size, "split_sentences": split_sentences or None}
    recipe = changed(recipe, {f"search.{key}": value for key, value in search.items() if value is not None})
    # Only the mode and the layers are taken: what training would refuse, such as fp16-lean with LAMB, is no matter.
    keys = {key: value for key, value in keys_of(recipe).items() if key == "precision.mode" or key.startswith(LAYER)}
    keys = override(override(keys, _precision_changes(recipe, precision, place, observer)), layers or {})
    recipe = recipe.model_copy(update={"precision": validate(keys).precision})
    weights, which = Checkpoints(run, observer).weights(checkpoint, recipe)
    tokenizer = Tokenizer.load(run.tokenizer_path, recipe.tokenizer.lowercase)
    return build_engine(recipe, tokenizer, weights, place), which


class _Logged(Observer):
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
        trust_code: bool = False,
    ) -> "Translator":
        """Open a run folder. The options are those of ``fpharness translate``, and have the same defaults."""
        folder = RunFolder.open(run)
        engine, _ = load_engine(
            folder,
            folder.recipe(),
            _Logged(),
            checkpoint=checkpoint,
            precision=precision,
            device=device and str(device),
            beam_size=beam_size,
            batch_size=batch_size,
            split_sentences=split_sentences,
            trust_code=trust_code,
        )
        return cls(engine)

    def translate(self, lines: Iterable[str]) -> list[str]:
        """One translation for each line, in order. Warnings go to the ``fpharness`` logger."""
        if isinstance(lines, str):
            raise TypeError("translate takes a list of lines, not one string")
        return self._engine.translate(lines, _Logged())
