"""The recipe of a run that starts from another run, its *origin*.

Later layers win: the defaults for fine-tuning, the origin's scoring and search, the recipe, and the command line. The
settings with which a model is trained from scratch would ruin a trained one, so they are left out of the recipe.
"""

from fpharness.keys import Keys, parse_toml
from fpharness.run.files.folder import RunFolder
from fpharness.translation.recipe import fine_tuning
from fpharness.translation.recipe.files import find_recipe, keys_of, override, read_keys, shipped_names
from fpharness.translation.recipe.schema import Recipe

_LR = "optimizer.lr"
_HIGHEST_LR = 3e-4
_INHERITED = ("score.", "search.", "train.max_length", "train.label_smoothing")
_LENGTH = ("train.epochs", "train.max_updates", "train.min_updates")
_FROM_SCRATCH = ("optimizer.", "schedule.", *_LENGTH, "validation.use_last", "validation.average")


def keys_from_origin(name: str, origin: RunFolder, theirs: Recipe, keep_training: bool) -> Keys:
    """Return the keys of the recipe ``name`` for a run that starts from ``origin``, whose recipe is ``theirs``.

    With ``keep_training``, the recipe trains as it does without an origin, and gets no defaults for fine-tuning.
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
    """If a file has the learning rate that trained the origin from scratch, drop the settings that it only repeats."""
    info = origin.info()
    recipes = [parse_toml(text, f"The recipe in {origin.info_path}") for text in (info.base_recipe, info.recipe)]
    if theirs.train.init_from or theirs.model.pretrained:  # only a rate that its fine-tuning passed over is too high
        recipes = [each for each in recipes if each.get(_LR, 0) > theirs.optimizer.lr]
    repeated = {key for key, value in keys.items() if any(each.get(key) == value for each in recipes)}
    if _LR not in repeated:
        return keys
    return {key: value for key, value in keys.items() if not (key in repeated and key.startswith(_FROM_SCRATCH))}
