"""What a recipe becomes when it starts from a pretrained model."""

from typing import Any

# None of these keys is optional, so a run's own recipe.toml, which has every key that is set, comes through unchanged.
DEFAULTS: dict[str, Any] = {
    "train.epochs": 3,
    "train.batch_sentences": 32,
    "train.loss_per": "token",
    "optimizer.name": "adamw",
    "optimizer.lr": 1e-4,
    "optimizer.grad_clip": 1.0,
    "schedule.name": "linear",
    "search.batch_size": 32,
}
LORA_DEFAULTS: dict[str, Any] = {"optimizer.lr": 1e-3}
_CORPUS = ("data.", "score.")
_ITS_OWN_MODEL = ("model.", "tokenizer.", "expect.")
_STILL_OF_USE = ("model.dropout", "tokenizer.source_language", "tokenizer.target_language")


def keys_that_carry_over(keys: dict[str, Any], shipped: bool) -> dict[str, Any]:
    """A shipped recipe is tuned to train its own model from nothing, at a rate that would wreck a pretrained one."""
    if "model.pretrained" in keys:
        return keys
    if shipped:
        return {key: value for key, value in keys.items() if key.startswith(_CORPUS)}
    return {key: value for key, value in keys.items() if key in _STILL_OF_USE or not key.startswith(_ITS_OWN_MODEL)}
