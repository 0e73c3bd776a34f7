"""Gather a pretrained model's config, tokenizer and weights in one folder, even if the user named a LoRA adapter."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fpharness.errors import InputError
from fpharness.observer import Observer
from fpharness.translation.data.hub import (
    ADAPTER_CONFIG,
    WEIGHTS,
    has_any,
    locate_config,
    locate_model,
    using_transformers,
)

_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = ("tokenizer*.json", "*.model", "*.spm")
_MODEL_FILE_PREFIXES = ("config.json", "generation_config.json", "model", "pytorch_model")


def config_folder(folder: Path, commit: str | None, name: str) -> Path:
    """Return ``folder``, or the base model's folder if ``folder`` holds only an adapter."""
    if (folder / "config.json").is_file() or not (folder / ADAPTER_CONFIG).is_file():
        return folder
    with _base_of(folder, commit, name) as (base, revision):
        return locate_config(base, revision)[0]


@contextmanager
def model_folder(
    name: str, revision: str | None, observer: Observer, with_weights: bool = True
) -> Iterator[tuple[Path, Path | None]]:
    """Yield the model's folder, which may be temporary, and the folder of an adapter to merge into it, if any."""
    weights = WEIGHTS if with_weights else ()
    commit = locate_config(name, revision)[1]
    own = locate_model(name, commit, observer, weights)
    if not (own / ADAPTER_CONFIG).is_file():
        _require_weights(own, weights, name)
        yield own, None
        return
    _read_adapter_config(own, name)
    if with_weights:
        _require_weights(locate_model(name, commit, observer, _ADAPTER_WEIGHTS), _ADAPTER_WEIGHTS, name)
    has_model = (own / "config.json").is_file() and (has_any(own, weights) or not with_weights)
    has_tokenizer = has_any(own, _TOKENIZER_FILES)
    model = tokenizer = own
    if has_model:
        observer.note(f"{name} holds a LoRA adapter, which is merged into the model beside it.")
    if not (has_model and has_tokenizer):
        with _base_of(own, commit, name) as (base, base_revision):
            if not has_model:
                observer.note(f"{name} is a LoRA adapter, which is merged into its base, {base}.")
                model = locate_model(base, base_revision, observer, weights)
                _require_weights(model, weights, base)
            if not has_tokenizer:
                tokenizer = locate_model(base, base_revision, observer, ())
    files = [file for file in model.iterdir() if file.name.startswith(_MODEL_FILE_PREFIXES)]
    files += [file for file in tokenizer.iterdir() if not file.name.startswith((*_MODEL_FILE_PREFIXES, "adapter_"))]
    # Link everything but the adapter, which transformers would otherwise load without our checks.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as links:  # Windows cannot delete a mapped file
        for file in filter(Path.is_file, files):
            try:
                Path(links, file.name).symlink_to(file.absolute())
            except OSError:  # a link needs special rights on Windows
                shutil.copyfile(file, Path(links, file.name))
        yield Path(links), own


def _require_weights(folder: Path, kinds: tuple[str, ...], name: str) -> None:
    if kinds and not has_any(folder, kinds):
        raise InputError(f"{name} has no weights for PyTorch: neither {' nor '.join(kinds).replace('*', '')}.")


def _read_adapter_config(folder: Path, name: str) -> dict[str, Any]:
    with using_transformers(f"Cannot read the {ADAPTER_CONFIG} of {name}"):
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if (kind := config.get("peft_type")) != "LORA":
            raise InputError(
                f"{name} is an adapter of the type {kind}, and only LoRA is supported. "
                "If peft's merge_and_unload can merge it, save the result and name that folder."
            )
    return config


@contextmanager
def _base_of(folder: Path, commit: str | None, name: str) -> Iterator[tuple[str, str | None]]:
    """Yield the name and revision of an adapter's base model. Errors in the block are reworded to name the adapter."""
    config = _read_adapter_config(folder, name)
    base = str(config.get("base_model_name_or_path") or "")
    try:
        if not base:
            raise InputError("It does not name one.")
        # A relative path refers to the directory in which the adapter was trained, often the adapter's parent folder.
        places = (Path(base), folder.resolve().parent / base, folder / base)
        local = next(filter(Path.is_dir, places), None)
        if local and commit:
            raise InputError("That is a local folder, which an adapter from the Hub may not name.")
        yield (str(local), None) if local else (base, config.get("revision"))
    except InputError as error:
        raise InputError(
            f"{name} is a LoRA adapter, and needs its base model {base!r}. {error} To name another, set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}, or copy the base's files into its folder."
        ) from error
