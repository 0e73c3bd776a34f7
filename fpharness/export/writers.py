"""Which writer a model and a format get. Each is imported only when it is called, since its library is an extra."""

from pathlib import Path
from typing import Any

from fpharness.data.tokenizers.learnt import Tokenizer
from fpharness.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.export.instructions import Instructions
from fpharness.export.portable import PortableModel
from fpharness.recipe.schema import Recipe
from fpharness.translation.engine import Engine
from fpharness.translation.settings import SearchSettings


def write_export(engine: Engine, recipe: Recipe, format_name: str, folder: Path, precision: str) -> Instructions:
    """The model and its tokenizer. ``engine`` is in FP32."""
    search, tokenizer = engine.search.model_copy(update={"beam_size": recipe.search.beam_size}), engine.tokenizer
    if isinstance(tokenizer, PretrainedTokenizer):
        template, facts = f"pretrained-{format_name}", _write_pretrained(engine, search, format_name, folder, precision)
    else:
        template, facts = format_name, _write_ours(engine, recipe, format_name, folder, precision)
    return Instructions(
        template,
        model=recipe.model,
        precision=precision,
        search=search,
        beam_size=search.beam_size,
        spare=search.spare_tokens,
        prefix=tokenizer.source_prefix,
        blank=len(tokenizer.encode_sources([""])[0]),
        longest_source=search.max_source_length + sum(tokenizer.source_marks),
        lowercase=recipe.tokenizer.lowercase,
        **facts,
    )


def _write_ours(engine: Engine, recipe: Recipe, format_name: str, folder: Path, precision: str) -> dict[str, Any]:
    assert isinstance(engine.tokenizer, Tokenizer)
    longest = max(recipe.search.max_length, recipe.search.max_source_length + 2)
    model = PortableModel.of(engine.model, recipe.model, engine.tokenizer, longest)
    if format_name == "ctranslate2":
        from fpharness.export.to_ctranslate2 import write_ctranslate2

        write_ctranslate2(model, folder, precision)
    elif format_name == "transformers":
        from fpharness.export.to_transformers import write_transformers

        write_transformers(model, recipe.search, folder, precision)
    else:
        from fpharness.export.to_onnx import write_onnx

        write_onnx(model, folder)
    (folder / "tokenizer.model").write_bytes(model.tokenizer.model)
    return {"pre_norm": model.settings.pre_norm, "pieces": model.pieces, "ids": model.vocabulary}


def _write_pretrained(
    engine: Engine, search: SearchSettings, format_name: str, folder: Path, precision: str
) -> dict[str, Any]:
    from fpharness.export.pretrained import stock_model, write_stock_model, write_tokenizer

    tokenizer = engine.tokenizer
    assert isinstance(tokenizer, PretrainedTokenizer)
    stock = stock_model(engine.model, tokenizer)
    write_tokenizer(tokenizer, folder)
    facts = {"languages": tokenizer.languages, "opening": tokenizer.pieces(tokenizer.opening)}
    if format_name == "transformers":
        write_stock_model(stock, tokenizer, search, folder, precision)
        return facts
    from fpharness.export.pretrained_to_ctranslate2 import source_pieces, write_pretrained_ctranslate2

    write_pretrained_ctranslate2(stock, tokenizer, folder, precision)
    marks = source_pieces(tokenizer, tokenizer.with_prefix(None).encode_sources([""])[0])
    return facts | {
        "before": marks[: tokenizer.source_marks[0]],
        "after": marks[tokenizer.source_marks[0] :],
        "banned": [[piece] for piece in tokenizer.pieces(tokenizer.vocabulary.never_generated)],
        "two_vocabularies": getattr(tokenizer.backend, "separate_vocabs", False),
    }
