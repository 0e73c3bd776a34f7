"""The export formats: which models and precisions each one supports, and which libraries it needs."""

from dataclasses import dataclass

from fpharness.errors import InputError
from fpharness.extras import require
from fpharness.translation.models.settings import ModelSettings

_MODEL_NAMES = {"gnmt": "GNMT", "transformer": "the Transformer", "pretrained": "a pretrained model"}


@dataclass(frozen=True)
class ExportFormat:
    runtime: str  # the package that loads it
    models: tuple[str, ...]
    precisions: tuple[str, ...]
    also_needs: tuple[str, ...] = ()  # the other modules that are needed to write it


FORMATS = {
    "ctranslate2": ExportFormat("ctranslate2", ("transformer", "pretrained"), ("fp32", "fp16", "bf16", "int8")),
    "transformers": ExportFormat(
        "transformers", ("transformer", "pretrained"), ("fp32", "fp16", "bf16"), ("google.protobuf",)
    ),
    "onnx": ExportFormat("onnxruntime", ("gnmt", "transformer"), ("fp32",), ("onnx",)),
}


def choose_format(name: str, precision: str, model: ModelSettings) -> ExportFormat:
    """Return the format, after checking that it supports the model and precision, and has its libraries."""
    chosen = FORMATS[name]
    suitable = [other for other, row in FORMATS.items() if model.arch in row.models]
    if not suitable:
        raise InputError(
            f"No format can hold {model.arch}, a model class of your own. To serve it, use fpharness.Translator."
        )
    if name not in suitable:
        options = " or ".join(f"--format {other}" for other in suitable)
        retrain = ", or train the recipe small-transformer" if model.arch == "gnmt" else ""
        raise InputError(f"{name} cannot hold {_MODEL_NAMES[model.arch]}. Use {options}{retrain}.")
    if precision not in chosen.precisions:
        others = [f"--format {other}" for other in suitable if precision in FORMATS[other].precisions]
        raise InputError(
            f"An export to {name} takes --precision {' or '.join(chosen.precisions)}, not {precision!r}."
            + (f" For {precision}, use {' or '.join(others)}." if others else "")
        )
    require(f"An export to {name}", chosen.runtime, *chosen.also_needs)
    return chosen
