"""One folder with a pretrained model's config, tokenizer and weights, also where its name is a LoRA adapter's."""

import json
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
_SIGNS_OF_A_TOKENIZER = ("tokenizer*.json", "*.model", "*.spm")
_OF_THE_MODEL = ("config.json", "generation_config.json", "model", "pytorch_model")  # how the files' names begin


def config_folder(folder: Path, commit: str | None, name: str) -> Path:
    """The located folder itself, or the base's if it holds an adapter alone."""
    if (folder / "config.json").is_file() or not (folder / ADAPTER_CONFIG).is_file():
        return folder
    with _base_of(folder, commit, name) as (base, revision):
        return locate_config(base, revision)[0]


@contextmanager
def model_folder(
    name: str, revision: str | None, observer: Observer, with_weights: bool = True
) -> Iterator[tuple[Path, Path | None]]:
    """The model's folder, which may last only as long as the block, and that of an adapter to merge into it."""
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
    has_tokenizer = has_any(own, _SIGNS_OF_A_TOKENIZER)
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
    files = [file for file in model.iterdir() if file.name.startswith(_OF_THE_MODEL)]
    files += [file for file in tokenizer.iterdir() if not file.name.startswith((*_OF_THE_MODEL, "adapter_"))]
    with tempfile.TemporaryDirectory() as links:  # transformers would load an adapter that it finds, unchecked
        for file in files:
            Path(links, file.name).symlink_to(file.absolute())
        yield Path(links), own


def _require_weights(folder: Path, kinds: tuple[str, ...], name: str) -> None:
    if kinds and not has_any(folder, kinds):
        raise InputError(f"{name} has no weights for PyTorch: neither {' nor '.join(kinds).replace('*', '')}.")


def _read_adapter_config(folder: Path, name: str) -> dict[str, Any]:
    with using_transformers(f"Cannot read the {ADAPTER_CONFIG} of {name}"):
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if (kind := config.get("peft_type")) != "LORA":
            raise InputError(
                f"{name} is an adapter of the type {kind}, and only LoRA is taken. "
                "If peft's merge_and_unload can merge it, save the result and name that folder."
            )
    return config


@contextmanager
def _base_of(folder: Path, commit: str | None, name: str) -> Iterator[tuple[str, str | None]]:
    """The name and the revision of an adapter's base. A failure to find it says whose base it is."""
    config = _read_adapter_config(folder, name)
    base = str(config.get("base_model_name_or_path") or "")
    try:
        if not base:
            raise InputError("It does not name one.")
        # A relative path was written from wherever the adapter was trained, which is often the folder above it.
        places = (Path(base), folder.resolve().parent / base, folder / base)
        local = next(filter(Path.is_dir, places), None)
        if local and commit:
            raise InputError("That is a folder here, which an adapter from the Hub may not name.")
        yield (str(local), None) if local else (base, config.get("revision"))
    except InputError as error:
        raise InputError(
            f"{name} is a LoRA adapter, and needs its base model {base!r}. {error} To name another, set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}, or copy the base's files into its folder."
        ) from error
