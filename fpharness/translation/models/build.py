"""Builds a model from its settings. It may be a built-in architecture or the user's own class."""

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

LOADED_FILES: dict[bytes, dict[str, Any]] = {}  # keyed by content, since each run folder has its own copy of the file


def build_model(settings: ModelSettings, vocab_size: int, pad_id: int = TranslationModel.pad_id) -> TranslationModel:
    """Initialize a model from torch's global generator. This may run a user's code, which the caller must trust."""
    count = settings.parameter_count(vocab_size)
    require_memory(4 * count, f"A model of {count:,} parameters", settings.how_to_shrink)
    model = _construct(settings, vocab_size + -vocab_size % 8)  # tensor cores want multiples of 8
    model.pad_id = pad_id
    return model


def _construct(settings: ModelSettings, vocab_size: int) -> TranslationModel:
    if not settings.is_users_class:
        return {"gnmt": GNMT, "transformer": Transformer}[settings.arch](vocab_size, settings)
    model_class = _import_class(settings.arch)
    try:
        inspect.signature(model_class).bind(vocab_size, settings.hidden_size, **settings.options)
    except TypeError as error:
        raise InputError(f"{settings.arch} must take (vocab_size, hidden_size, **model.options): {error}") from error
    return model_class(vocab_size, settings.hidden_size, **settings.options)


def _run_once(path: Path) -> dict[str, Any]:
    """Execute a model file and cache its globals, because every validation builds the model again."""
    code = path.read_bytes()
    if code not in LOADED_FILES:
        with torch.random.fork_rng([]):  # random draws in the file must not change the first model's weights
            LOADED_FILES[code] = runpy.run_path(str(path))
    return LOADED_FILES[code]


def _import_class(arch: str) -> type[TranslationModel]:
    path, name = arch.rsplit(":", 1)
    if path.endswith(".py") and not Path(path).is_file():
        raise InputError(f"model.arch refers to {path}, but there is no such file.")
    try:
        names = _run_once(Path(path)) if path.endswith(".py") else vars(importlib.import_module(path))
    except ImportError as error:
        raise InputError(f"Cannot import {path} for model.arch: {error}. Install it, or name its .py file.") from error
    model_class = names.get(name)
    if not (isinstance(model_class, type) and issubclass(model_class, TranslationModel)):
        raise InputError(f"{path} has no class {name} that derives from fpharness.TranslationModel.")
    return model_class
