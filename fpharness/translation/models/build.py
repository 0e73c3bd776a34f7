"""From settings to a model."""

import importlib
import inspect
import runpy
from pathlib import Path
from typing import Any

import torch

from fpharness.errors import InputError
from fpharness.machine.memory import require_memory
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.models.gnmt import GNMT
from fpharness.translation.models.settings import ModelSettings
from fpharness.translation.models.transformer import Transformer

SMALLER_MODEL = "Lower model.hidden_size, model.layers or tokenizer.vocab_size."
LOADED_FILES: dict[bytes, dict[str, Any]] = {}  # by content, since a run holds its own copy of the file


def build_model(settings: ModelSettings, vocab_size: int, pad_id: int = TranslationModel.pad_id) -> TranslationModel:
    """A new model, drawn from torch's global generator. It imports a user's class, so the caller must have consent."""
    count = settings.parameter_count(vocab_size)
    require_memory(4 * count, f"A model of {count:,} parameters", SMALLER_MODEL)
    model = _construct(settings, vocab_size + -vocab_size % 8)  # tensor cores want multiples of 8
    model.pad_id = pad_id
    return model


def _construct(settings: ModelSettings, vocab_size: int) -> TranslationModel:
    if not settings.is_users_class:
        return {"gnmt": GNMT, "transformer": Transformer}[settings.arch](vocab_size, settings)
    found = _import_class(settings.arch)
    try:
        inspect.signature(found).bind(vocab_size, settings.hidden_size, **settings.options)
    except TypeError as error:
        raise InputError(f"{settings.arch} must take (vocab_size, hidden_size, **model.options): {error}") from error
    return found(vocab_size, settings.hidden_size, **settings.options)


def _run_once(path: Path) -> dict[str, Any]:
    """Every validation builds a model, and the file's own top-level code must not run again each time."""
    code = path.read_bytes()
    if code not in LOADED_FILES:
        with torch.random.fork_rng([]):  # else the first model could start from other weights than a later one
            LOADED_FILES[code] = runpy.run_path(str(path))
    return LOADED_FILES[code]


def _import_class(arch: str) -> type[TranslationModel]:
    home, name = arch.rsplit(":", 1)
    if home.endswith(".py") and not Path(home).is_file():
        raise InputError(f"model.arch names {home}, and there is no such file.")
    try:
        names = _run_once(Path(home)) if home.endswith(".py") else vars(importlib.import_module(home))
    except ImportError as error:
        raise InputError(f"Cannot import {home} for model.arch: {error}. Install it, or name its .py file.") from error
    found = names.get(name)
    if not (isinstance(found, type) and issubclass(found, TranslationModel)):
        raise InputError(f"{home} has no class {name} that derives from fpharness.TranslationModel.")
    return found
