"""The defaults for fine-tuning, and which of a recipe's keys still apply to a pretrained model."""

from fpharness.keys import Keys

# Do not add a default for a key that can be None. A stored recipe.toml omits keys that are None, so loading it again
# would fill in the default and train differently.
DEFAULTS: Keys = {
    "train.epochs": 3,
    "train.batch_sentences": 32,
    "train.loss_per": "token",
    "optimizer.name": "adamw",
    "optimizer.lr": 1e-4,
    "optimizer.grad_clip": 1.0,
    "schedule.name": "linear",
    "search.batch_size": 32,
}
LORA_DEFAULTS: Keys = {"optimizer.lr": 1e-3}
_CORPUS_SECTIONS = ("data.", "score.")
_MODEL_SECTIONS = ("model.", "tokenizer.", "expect.")
_FOR_ANY_MODEL = ("model.dropout", "tokenizer.source_language", "tokenizer.target_language")


def keys_that_carry_over(keys: Keys, shipped: bool) -> Keys:
    """Return the keys of a recipe that still apply when a pretrained model replaces the recipe's own.

    A shipped recipe keeps only its corpus and scoring. Its learning rate is tuned for training from scratch, and would
    ruin a pretrained model.
    """
    if "model.pretrained" in keys:
        return keys
    if shipped:
        return {key: value for key, value in keys.items() if key.startswith(_CORPUS_SECTIONS)}
    return {key: value for key, value in keys.items() if key in _FOR_ANY_MODEL or not key.startswith(_MODEL_SECTIONS)}
