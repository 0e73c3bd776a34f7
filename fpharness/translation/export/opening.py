"""Opening an export that is already there. It may be someone else's, so nothing in it is run as code."""

import json
from pathlib import Path

from fpharness.errors import InputError
from fpharness.translation.export.formats import choose_format
from fpharness.translation.export.instructions import Instructions
from fpharness.translation.export.served import Served
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine

_SIGNS = {"model.bin": "ctranslate2", "encoder.onnx": "onnx", "config.json": "transformers"}
_CODE = ("auto_map", "attn_implementation", "quantization_config")  # keys by which a config can have code fetched


def format_of(folder: Path) -> str:
    if found := [name for file, name in _SIGNS.items() if (folder / file).is_file()]:
        return found[0]
    raise InputError(f"{folder} is no export of a model: it has none of {', '.join(_SIGNS)}.")


def open_export(folder: Path, engine: Engine, recipe: Recipe) -> Served:
    """``engine`` is the run's. Under ``runtime_of``."""
    name = choose_format(format_of(folder), "fp32", recipe.model).name
    try:
        configs = {file.name: json.loads(file.read_bytes()) for file in folder.glob("*config.json")}
        if keys := [key for key in _CODE if any(f'{key}"' in json.dumps(config) for config in configs.values())]:
            raise InputError(
                f"A config in {folder} has {keys[0]}, which no export of ours has, and which can run code."
            )
        precision = "bf16" if configs.get("config.json", {}).get("dtype") == "bfloat16" else "fp32"
        served = Served(
            Instructions(engine, recipe, name, precision), name, folder, engine.tokenizer, engine.search.beam_size
        )
        alike = served.has_our_tokenizer()
    except Exception as error:  # each runtime has errors of its own
        if isinstance(error, InputError):
            raise
        raise InputError(f"{name} cannot load {folder}: {error}") from error
    if not alike:
        raise InputError(f"{folder} has another tokenizer than the run, so their losses cannot be compared.")
    return served
