"""Find a pretrained model's files, in a folder or on the Hugging Face Hub, and read its config."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fpharness.errors import InputError, RunError
from fpharness.extras import require
from fpharness.machine.memory import is_out_of_memory
from fpharness.observer import Observer

FAMILIES = "T5, Flan-T5, Marian (OPUS-MT), M2M-100, NLLB, mBART or FSMT"
_SMALL_FILES = ["*.json", "*.model", "*.spm", "*.txt"]
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


@contextmanager
def using_transformers(failure: str) -> Iterator[None]:
    """Silence transformers, and turn any error that it raises into an InputError that starts with ``failure``."""
    require("A pretrained model", "transformers")
    from transformers.utils import logging as transformers_logging

    level, bars = logging.root.manager.disable, transformers_logging.is_progress_bar_enabled()
    logging.disable(logging.WARNING)  # this also silences the libraries that transformers imports
    transformers_logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | RunError) or is_out_of_memory(error):
            raise
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"{failure}: {cause.rstrip('.')}.") from error
    finally:
        logging.disable(level)
        if bars:
            transformers_logging.enable_progress_bar()


@contextmanager
def _explaining_hub_errors(name: str, revision: str | None) -> Iterator[None]:
    with using_transformers(f"Cannot download {name}"):
        from huggingface_hub import errors

        try:
            yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if isinstance(cause, errors.GatedRepoError):
                message = f"{name} is gated. Accept its terms on its page on the Hub, and log in with: hf auth login"
            elif isinstance(cause, errors.RevisionNotFoundError):
                message = f"{name} has no revision {revision}. Set model.revision to a branch, a tag or a commit."
            elif isinstance(cause, errors.RemoteEntryNotFoundError):
                message = f"{name} has no config.json, so it is not a transformers model. Name a model of {FAMILIES}."
            elif isinstance(cause, errors.HFValidationError) or status in (401, 403, 404):
                message = (
                    f"There is no folder {name}, and the Hugging Face Hub has no model of that name that you may read. "
                    "Check the spelling. For a private model, log in with: hf auth login"
                )
            else:
                reason = getattr(error, "strerror", None) or str(cause or error).partition("\n")[0].rstrip(".")
                raise RunError(
                    f"Cannot download {name}: {reason}. Try again, or name a folder that holds the model."
                ) from error
            raise InputError(message) from error


def locate_config(name: str, revision: str | None) -> tuple[Path, str | None]:
    """Return the folder with the config of the model or adapter, and its commit if it comes from the Hub."""
    if Path(name).is_dir():
        if revision:
            raise InputError(f"model.revision is for a model on the Hub, and {name} is a folder. Leave it out.")
        return Path(name), None
    if Path(name).exists():
        raise InputError(f"{name} is a file. Name the folder that holds the model, or give its name on the Hub.")
    with _explaining_hub_errors(name, revision):
        from huggingface_hub import errors, hf_hub_download

        try:
            folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        except errors.EntryNotFoundError:
            folder = Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision)).parent
    return folder, folder.name


def locate_model(name: str, revision: str | None, observer: Observer, weights: Sequence[str] = WEIGHTS) -> Path:
    """Return a folder with the configs, the tokenizer, and the files of the first ``weights`` pattern that matches.

    We download the files ourselves, because if transformers is given a model's name, it asks the Hub to convert any
    weights that are not safetensors. Given a folder, it makes no request.
    """
    folder, commit = locate_config(name, revision)
    if commit is None:
        return folder
    observer.progress(f"Downloading {name}", 0, None)
    with _explaining_hub_errors(name, revision):
        from huggingface_hub import snapshot_download

        for patterns in [[*_SMALL_FILES, kind] for kind in weights] or [_SMALL_FILES]:
            snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns="*/*")
            if has_any(folder, weights):
                break
    observer.progress(f"Downloading {name}", 1, 1)
    return folder


def has_any(folder: Path, patterns: Sequence[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def read_config(folder: Path, name: str) -> Any:
    """Return the model's config. Raise an error unless it is a text encoder-decoder that transformers implements."""
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json. Name a folder that transformers' save_pretrained wrote.")
    with using_transformers(f"Cannot read the config of {name}"):
        import transformers

        keys, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        if (kind := keys.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{name} is of the type {kind!r}, for which transformers has no code, and fpharness never runs "
                f"code that comes with a model. Name a model of {FAMILIES}."
            )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if not config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            raise InputError(f"{name} is a {kind} model, not an encoder-decoder for text. Name a model of {FAMILIES}.")
        if keys.get("quantization_config"):
            raise InputError(
                f"{name} is quantized, and training needs unquantized weights. Name the model that it came from."
            )
    return config
