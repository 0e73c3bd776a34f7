"""Opens an existing export for ``evaluate``. The folder may come from anyone, so no code in it is ever executed."""

import json
from pathlib import Path

from fpharness.errors import InputError
from fpharness.translation.export.formats import choose_format
from fpharness.translation.export.instructions import Instructions
from fpharness.translation.export.served import Served
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine

_FORMAT_BY_FILE = {"model.bin": "ctranslate2", "encoder.onnx": "onnx", "config.json": "transformers"}
_UNSAFE_KEYS = ("auto_map", "attn_implementation", "quantization_config")  # these can load code


def format_of(folder: Path) -> str:
    if found := [name for file, name in _FORMAT_BY_FILE.items() if (folder / file).is_file()]:
        return found[0]
    raise InputError(f"{folder} is not an exported model: it has none of {', '.join(_FORMAT_BY_FILE)}.")


def open_export(folder: Path, engine: Engine, recipe: Recipe) -> Served:
    """Load an export of the run whose model is ``engine``. Call this inside ``runtime_of``."""
    name = choose_format(format_of(folder), "fp32", recipe.model).name
    try:
        configs = {file.name: json.loads(file.read_bytes()) for file in folder.glob("*config.json")}
        text = json.dumps(list(configs.values()))  # search the text, to find a key at any depth
        if keys := [key for key in _UNSAFE_KEYS if f'{key}"' in text]:
            raise InputError(f"A config in {folder} has {keys[0]}, which can run code. fpharness never writes that.")
        precision = "bf16" if configs.get("config.json", {}).get("dtype") == "bfloat16" else "fp32"
        instructions = Instructions(engine, recipe, name, precision)
        served = Served(instructions, name, folder, engine.tokenizer, engine.search.beam_size)
        same_tokenizer = served.has_our_tokenizer()
    except InputError:
        raise
    except Exception as error:  # each runtime raises its own error types
        raise InputError(f"{name} cannot load {folder}: {error}") from error
    if not same_tokenizer:
        raise InputError(f"{folder} has a different tokenizer from the run, so their losses cannot be compared.")
    return served
