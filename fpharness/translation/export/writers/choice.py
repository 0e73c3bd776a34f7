"""Picks the writer for a model and a format. Writers are imported lazily, because their libraries are optional."""

from pathlib import Path

from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.export.writers.portable import PortableModel
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine


def write_export(engine: Engine, recipe: Recipe, format_name: str, folder: Path, precision: str) -> None:
    """Write the model and its tokenizer to ``folder``. ``engine`` must be in FP32."""
    write = _write_ours if isinstance(engine.tokenizer, Tokenizer) else _write_pretrained
    write(engine, recipe, format_name, folder, precision)


def _write_ours(engine: Engine, recipe: Recipe, format_name: str, folder: Path, precision: str) -> None:
    assert isinstance(engine.tokenizer, Tokenizer)
    longest = max(recipe.search.max_length, recipe.search.max_source_length + 2)
    model = PortableModel.of(engine.model, recipe.model, engine.tokenizer, longest)
    if format_name == "ctranslate2":
        from fpharness.translation.export.writers.to_ctranslate2 import write_ctranslate2

        write_ctranslate2(model, folder, precision)
    elif format_name == "transformers":
        from fpharness.translation.export.writers.to_transformers import write_transformers

        write_transformers(model, recipe.search, folder, precision)
    else:
        from fpharness.translation.export.writers.to_onnx import write_onnx

        write_onnx(model, folder)
    (folder / "tokenizer.model").write_bytes(model.tokenizer.model)


def _write_pretrained(engine: Engine, recipe: Recipe, format_name: str, folder: Path, precision: str) -> None:
    from fpharness.translation.export.writers.pretrained import (
        to_transformers_model,
        write_tokenizer,
        write_transformers_model,
    )

    tokenizer = engine.tokenizer
    assert isinstance(tokenizer, PretrainedTokenizer)
    model = to_transformers_model(engine.model, tokenizer)
    write_tokenizer(tokenizer, folder)
    if format_name == "transformers":
        search = engine.search.model_copy(update={"beam_size": recipe.search.beam_size})
        write_transformers_model(model, tokenizer, search, folder, precision)
    else:
        from fpharness.translation.export.writers.pretrained_to_ctranslate2 import write_pretrained_ctranslate2

        write_pretrained_ctranslate2(model, tokenizer, folder, precision)
