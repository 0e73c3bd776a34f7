"""Turning a user's request into the recipe that will run, whether the run is new, fine-tuned or resumed."""

from dataclasses import dataclass, field
from pathlib import Path

from fpharness.compare.folder import home_of
from fpharness.errors import InputError
from fpharness.keys import Keys, parse_toml
from fpharness.observer import Observer
from fpharness.run.files.events import Start
from fpharness.run.files.folder import RunFolder
from fpharness.settings import Effect
from fpharness.translation.recipe import fine_tuning
from fpharness.translation.recipe.files import (
    MASKS,
    as_stored,
    changed,
    differences,
    effects_of,
    find_recipe,
    keys_of,
    load_recipe,
    note_on_lost_decay,
    override,
    read_keys,
    recipe_name,
    shipped_names,
    to_toml,
    validate,
)
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Snapshot
from fpharness.translation.stored.opening import last_used_recipe, recipe_of
from fpharness.translation.stored.trust import check_model_size, kept_inside, require_consent
from fpharness.translation.training.pretrained.loading import pinned

_LR = "optimizer.lr"
_HIGHEST_LR = 3e-4
_INHERITED = ("score.", "search.", "train.max_length", "train.label_smoothing")
_LENGTH = ("train.epochs", "train.max_updates", "train.min_updates")
_FROM_SCRATCH = ("optimizer.", "schedule.", *_LENGTH, "validation.use_last", "validation.average")


@dataclass(frozen=True)
class Request:
    recipe: str | None = None  # the name of a shipped recipe, or a file
    changes: Keys = field(default_factory=dict)
    out: Path | None = None
    resume: bool = False
    device: str | None = None
    trust_code: bool = False

    @property
    def name(self) -> str:
        return recipe_name(self.recipe, self.changes)

    def base_text(self) -> str:
        """Return the recipe as TOML, before the command line's changes."""
        return to_toml(read_keys(find_recipe(self.name)))


def describe_recipe(request: Request, recipe: Recipe, observer: Observer) -> None:
    if recipe.model.pretrained and request.recipe in shipped_names():
        observer.note(
            f"The recipe {request.recipe} is tuned for a model of its own, so only its corpus and scoring are used. "
            f"Fine-tuning uses {recipe.optimizer.name} at a learning rate of {recipe.optimizer.lr:g}."
        )
    elif recipe.train.init_from:
        length = f"{recipe.train.epochs} epochs" if recipe.train.epochs else f"{recipe.train.max_updates:,} updates"
        observer.note(
            f"Fine-tuning for {length}, with {recipe.optimizer.name} at a learning rate of {recipe.optimizer.lr:g}."
        )
    elif not request.recipe and request.name == "small" and recipe.model.arch == "gnmt":
        observer.note(
            "The default recipe is small, a GNMT, which exports only to ONNX in FP32. To serve a model in INT8, or "
            "with CTranslate2 or transformers, train the recipe small-transformer instead."
        )
    keys = read_keys(find_recipe(request.name))
    if recipe.model.pretrained or recipe.train.init_from:
        keys = fine_tuning.DEFAULTS | ({} if request.name in shipped_names() else keys)
    if not recipe.optimizer.weight_decay and (note := note_on_lost_decay(keys, request.changes)):
        observer.note(note)
    idle = [key for key, value in request.changes.items() if key.startswith("validation.") and value is not None]
    if idle and not recipe.train.evaluate:
        observer.note(f"Warning: --no-eval also skips validation, so {idle[0]} has no effect.")


def new_recipe(request: Request, keep_training: bool = False) -> Recipe:
    """Return a new run's recipe. With ``keep_training``, ``train.init_from`` brings no defaults for fine-tuning."""
    home = home_of(file := find_recipe(request.name))
    recipe = load_recipe(request.recipe, request.changes)
    # A model class that the user has just named needs no further consent.
    may_run = request.trust_code or "model.arch" in request.changes
    if home is not None:
        recipe = changed(recipe, {MASKS: (as_stored(read_keys(file)) | request.changes)[MASKS]})
        require_consent(recipe, home, may_run)
        if (key := "train.init_from" if recipe.train.init_from else "tokenizer.model") not in request.changes:
            recipe = kept_inside(recipe, home, key, request.trust_code)
    if recipe.train.init_from is None:
        return pinned(recipe) if recipe.model.pretrained else recipe

    origin = RunFolder.open(recipe.train.init_from)
    theirs = recipe_of(origin)
    require_consent(theirs, origin, request.trust_code or theirs.model.arch == recipe.model.arch)
    check_model_size(theirs, origin)
    if request.changes.get("model.pretrained", theirs.model.pretrained) != theirs.model.pretrained:
        raise InputError("--init-from and --pretrained each name the model to start from. Give one of them.")
    if recipe.train.lora and not theirs.model.pretrained:
        raise InputError(f"--lora adapts a pretrained model, and {origin.path} did not begin from one.")
    if home is None or "train.init_from" in request.changes:  # otherwise it is a stored recipe, which is complete
        keys = _keys_from_origin(request.name, origin, theirs, keep_training)
        recipe = load_recipe(request.recipe, request.changes, keys | {MASKS: recipe.train.dropout_masks})
    if recipe.data.source_prefix is None and "data.source_prefix" not in request.changes:
        recipe = changed(recipe, {"data.source_prefix": theirs.data.source_prefix})
    if not {*theirs.tags} <= {*recipe.tags}:
        recipe = changed(recipe, {"search.extra_tags": [*dict.fromkeys(theirs.tags + recipe.tags)]})
    inherited = recipe.model_copy(update={"model": theirs.model, "tokenizer": theirs.tokenizer})
    wanted = changed(inherited, {k: v for k, v in request.changes.items() if k.startswith(("model.", "tokenizer."))})
    if conflicts := [text for key, text in differences(inherited, wanted).items() if key != "model.dropout"]:
        raise InputError(
            f"--init-from keeps the model and tokenizer of {origin.path}, so it cannot change {conflicts[0]}."
        )
    return wanted


def resumed_recipe(request: Request, run: RunFolder) -> Recipe:
    """Return the run's own recipe with the requested changes, and refuse those that a resume cannot make."""
    present, stored, changes = recipe_of(run), last_used_recipe(run), request.changes
    require_consent(present, run, request.trust_code)
    check_model_size(present, run)
    # If the user names a recipe file again, any edits to it since the run began count as changes. A shipped recipe that
    # a later release has edited brings no changes.
    if request.recipe is not None and not (request.recipe == run.info().name and request.recipe in shipped_names()):
        began, now = (
            parse_toml(text, f"The recipe in {run.info_path}") for text in (run.info().base_recipe, request.base_text())
        )
        changes = override({key: now.get(key) for key in began | now if began.get(key) != now.get(key)}, changes)
    if str(changes.get("model.arch")).rpartition(".py:")[2] == stored.model.arch.rpartition(".py:")[2]:
        changes = {key: value for key, value in changes.items() if key != "model.arch"}  # the run has its own copy
    recipe = changed(present, changes)
    if fixed := [text for key, text in differences(stored, recipe).items() if Effect.CHECKPOINT in effects_of(key)]:
        raise InputError(
            f"A resumed run cannot change {'; '.join(fixed)}. Leave that out, or start a new run; "
            f"--init-from {run.quoted} starts one from these weights."
        )
    return recipe


def check_resumable(run: RunFolder, snapshot: Snapshot | None, finished: bool) -> None:
    """Refuse to resume if the log or a finished run's checkpoint is missing, which would overwrite its results."""
    remedy = f"To continue from its weights, start a new run with --init-from {run.quoted}."
    if snapshot is None and finished:
        raise InputError(f"{run.path} has finished, and has no whole checkpoint to resume from. {remedy}")
    # The whole log is read, so that a damaged line is refused before the resume writes anything.
    if snapshot is not None and not sum(isinstance(event, Start) for event in run.events()):
        raise InputError(f"The log {run.events_path} is missing or empty, so the run cannot go on. {remedy}")


def with_schedule_kept(stored: Recipe, recipe: Recipe, batches_per_epoch: int, finished: bool) -> Recipe:
    """Return the recipe with its schedule pinned to the original length, if the resume changes the run's length.

    Otherwise the learning rate would jump, since the schedule is a function of the length.
    """
    old, new = (r.train.planned_updates(batches_per_epoch) for r in (stored, recipe))
    changes: Keys = {}
    if old != new and recipe.schedule.updates is None:
        changes["schedule.updates"] = old
    beyond = new > (recipe.schedule.updates or old)
    if beyond and recipe.optimizer.lr != stored.optimizer.lr:
        changes["schedule.final_lr"] = recipe.optimizer.lr
        if finished:
            changes["optimizer.lr"] = stored.optimizer.lr
    return validate(override(keys_of(recipe), changes))  # these are the run's own values, so the limits do not apply


def _keys_from_origin(name: str, origin: RunFolder, theirs: Recipe, keep_training: bool) -> Keys:
    """Return the keys of the recipe ``name`` for a run that starts from ``origin``, whose recipe is ``theirs``.

    The keys come from three places, each of which overrides the ones before: the defaults for fine-tuning, the origin's
    scoring and search settings, and the recipe. Settings for training from scratch would ruin a trained model, so they
    are left out. With ``keep_training``, they stay, and the defaults for fine-tuning do not apply.
    """
    keys, stored = read_keys(find_recipe(name)), keys_of(theirs)
    inherited = {key: value for key, value in stored.items() if key.startswith(_INHERITED)}
    if name in shipped_names():
        keys = {key: value for key, value in keys.items() if not key.startswith("search.")}
    if keep_training and not theirs.model.pretrained:
        return inherited | keys
    if name in shipped_names():
        keys = fine_tuning.keys_that_carry_over(keys, shipped=True)
    elif "train.init_from" not in keys:
        keys = _without_settings_from_scratch(keys, origin, theirs)
    keys = inherited | {key: value for key, value in keys.items() if not key.startswith(("model.", "tokenizer."))}
    if theirs.model.pretrained:  # with this key, loading the recipe adds the defaults for a pretrained model
        return keys | {"model.pretrained": theirs.model.pretrained}
    lr = theirs.optimizer.lr if theirs.train.init_from else float(f"{theirs.optimizer.lr / 10:.3g}")
    return override(fine_tuning.DEFAULTS | {_LR: min(lr, _HIGHEST_LR)}, keys)


def _without_settings_from_scratch(keys: Keys, origin: RunFolder, theirs: Recipe) -> Keys:
    """If a recipe file has the origin's learning rate, drop the training settings that it shares with the origin.

    Such a file is the recipe that trained the origin from scratch, and is being reused for fine-tuning.
    """
    info = origin.info()
    recipes = [parse_toml(text, f"The recipe in {origin.info_path}") for text in (info.base_recipe, info.recipe)]
    # If the origin was itself fine-tuned, its own learning rate is safe to reuse. Only a recipe with a higher learning
    # rate counts as one for training from scratch.
    if theirs.train.init_from or theirs.model.pretrained:
        recipes = [each for each in recipes if each.get(_LR, 0) > theirs.optimizer.lr]
    repeated = {key for key, value in keys.items() if any(each.get(key) == value for each in recipes)}
    if _LR not in repeated:
        return keys
    return {key: value for key, value in keys.items() if not (key in repeated and key.startswith(_FROM_SCRATCH))}
