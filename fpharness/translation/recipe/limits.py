"""Upper and lower limits for a recipe's numbers. They are far beyond real use, and catch a typo before any work.

They are not part of the schema, because they apply only to new values. A stored run must open whatever its values are.
"""

from collections.abc import Container

from fpharness.errors import InputError
from fpharness.keys import Limits, check_ranges
from fpharness.precision.settings import PRECISION_LIMITS
from fpharness.translation.recipe.schema import Recipe

_UPDATES = 10**12
MOST_PARAMETERS = 20 * 10**9  # every process builds the whole model, in FP32 on the CPU
MODEL_SIZES = ("model.arch", "model.hidden_size", "model.layers", "model.decoder_layers", "model.feed_forward")

LIMITS: Limits = {
    "data.max_chars": (0, 10**12),
    "data.holdout": (0, 10**12),
    "tokenizer.vocab_size": (0, 2**24),
    "tokenizer.sample_pairs": (0, 10**12),
    "model.hidden_size": (0, 65_536),
    "model.layers": (0, 1000),
    "model.decoder_layers": (0, 1000),
    "model.heads": (0, 1024),
    "model.feed_forward": (0, 2**20),
    "model.embedding_scale": (1e-30, 1e30),
    "train.epochs": (0, 10**9),
    "train.min_updates": (0, 10**12),
    "train.max_updates": (0, _UPDATES),
    "train.batch_sentences": (0, 10**7),
    "train.batch_tokens": (0, 10**9),
    "train.accumulate": (0, 100_000),
    "train.max_length": (0, 10**6),
    "train.lora": (0, 4096),
    "train.r_drop": (0, 1e6),
    "train.log_every": (0, _UPDATES),
    "train.probe_every": (0, _UPDATES),
    "train.checkpoint_every": (0, _UPDATES),
    "train.keep_checkpoints": (0, 10**9),
    "optimizer.lr": (0, 1e30),
    "optimizer.eps": (1e-30, 1e6),
    "optimizer.weight_decay": (0, 1e6),
    "optimizer.grad_clip": (0, 1e30),
    "optimizer.norm_type": (0, 100),
    "optimizer.sam_rho": (0, 1e30),
    "optimizer.sam_interval": (0, _UPDATES),
    "schedule.warmup": (0, _UPDATES),
    "schedule.updates": (0, _UPDATES),
    "schedule.final_lr": (0, 1e30),
    **PRECISION_LIMITS,
    "precision.max_retries": (0, 10**6),
    "validation.every": (0, _UPDATES),
    "validation.sentence_losses_every": (0, _UPDATES),
    "validation.patience": (0, 10**9),
    "validation.average": (0, 10**6),
    "search.beam_size": (0, 1024),
    "search.batch_size": (0, 10**6),
    "search.length_penalty": (0, 10),
    "search.length_offset": (0, 10**6),
    "search.coverage_penalty": (0, 10**6),
    "search.max_length": (0, 100_000),
    "search.max_length_ratio": (0, 100_000),
    "search.spare_tokens": (0, 100_000),
    "search.max_source_length": (0, 100_000),
    "parallel.timeout": (0, 10**7),
}


def check_limits(recipe: Recipe, keys: Container[str]) -> None:
    """Raise an error if one of ``keys`` is outside its limits, or makes the model too large."""
    check_ranges(recipe, LIMITS, keys)
    if any(key in keys for key in MODEL_SIZES) and (count := recipe.model.parameter_count(0)) > MOST_PARAMETERS:
        raise InputError(
            f"This model would have over {count:,} parameters, and the limit is {MOST_PARAMETERS:,}. "
            "Lower model.hidden_size, model.layers or model.feed_forward."
        )
