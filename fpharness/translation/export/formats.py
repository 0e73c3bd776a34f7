"""The formats of an export: what each can hold, and what it needs."""

from dataclasses import dataclass

from fpharness.deploy.exporting import require_packages
from fpharness.errors import InputError
from fpharness.translation.models.settings import ModelSettings

_MODELS = {"gnmt": "GNMT", "transformer": "the Transformer", "pretrained": "a pretrained model"}


@dataclass(frozen=True)
class ExportFormat:
    name: str
    runtime: str  # the package that loads it
    models: tuple[str, ...]
    precisions: tuple[str, ...]
    needs: dict[str, str]  # the modules that write and check it, each with its package


FORMATS = {
    row.name: row
    for row in (
        ExportFormat(
            "ctranslate2",
            "ctranslate2",
            ("transformer", "pretrained"),
            ("fp32", "fp16", "bf16", "int8"),
            {"ctranslate2": "ctranslate2"},
        ),
        ExportFormat(
            "transformers",
            "transformers",
            ("transformer", "pretrained"),
            ("fp32", "fp16", "bf16"),
            {"transformers": "transformers", "google.protobuf": "protobuf"},
        ),
        ExportFormat(
            "onnx", "onnxruntime", ("gnmt", "transformer"), ("fp32",), {"onnx": "onnx", "onnxruntime": "onnxruntime"}
        ),
    )
}


def choose_format(name: str, precision: str, model: ModelSettings) -> ExportFormat:
    """The format, if it can hold the model in that precision and its libraries are here."""
    chosen, able = FORMATS[name], [row for row in FORMATS.values() if model.arch in row.models]
    if not able:
        raise InputError(
            f"No format can hold {model.arch}, a model class of your own. To serve it, use fpharness.Translator."
        )
    if chosen not in able:
        raise InputError(f"{name} cannot hold {_MODELS[model.arch]}. Use {_flags(able)}.")
    if precision not in chosen.precisions:
        others = [row for row in able if precision in row.precisions]
        raise InputError(
            f"An export to {name} takes --precision {' or '.join(chosen.precisions)}, not {precision!r}."
            + (f" For {precision}, use {_flags(others)}." if others else "")
        )
    require_packages(name, chosen.needs)
    return chosen


def _flags(rows: list[ExportFormat]) -> str:
    return " or ".join(f"--format {row.name}" for row in rows)
