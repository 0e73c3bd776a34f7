"""Builds sacrebleu's BLEU with any of its tokenizers. Two need extra packages, and four download a model."""

from pathlib import Path
from typing import Any

from sacrebleu.metrics import BLEU
from sacrebleu.tokenizers import tokenizer_spm

from fpharness.errors import InputError, RunError


def bleu_with(tokenize: str, **options: Any) -> BLEU:
    """Return the metric. If its tokenizer cannot be loaded, raise an error that says how to get it."""
    if tokenize not in BLEU.TOKENIZERS:
        raise InputError(f"This sacrebleu has no tokenizer {tokenize}. Upgrade it with: pip install -U sacrebleu")
    try:
        return BLEU(tokenize="flores101" if tokenize == "spm" else tokenize, force=True, **options)  # its new name
    except (RuntimeError, OSError, SystemExit) as error:  # sacrebleu exits after an SSL error
        if model := tokenizer_spm.SPM_MODELS.get(tokenize):
            path = Path(tokenizer_spm.SACREBLEU_DIR, "models", Path(model["url"]).name)
            raise RunError(
                f"Cannot load the model of the {tokenize} tokenizer: {error}. Download {model['url']} to {path}, "
                "or choose another score.tokenize."
            ) from error
        extra = tokenize.removesuffix("-mecab")
        raise InputError(
            f"The {tokenize} tokenizer needs MeCab. Install it with: pip install 'sacrebleu[{extra}]'"
        ) from error
