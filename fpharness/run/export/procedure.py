"""From a run to a checked folder: refuse, write, check, and only then give it its name."""

import os
from pathlib import Path

from fpharness import __version__
from fpharness.data.tokenizer import Tokenizer
from fpharness.errors import InputError
from fpharness.json_record import JsonRecord
from fpharness.observer import Observer
from fpharness.recipe.files import changed
from fpharness.recipe.schema import Recipe
from fpharness.run.export.check import Agreement, Check
from fpharness.run.export.formats import choose_format
from fpharness.run.export.instructions import Instructions
from fpharness.run.export.portable import PortableModel
from fpharness.run.folder import RunFolder
from fpharness.run.translator import load_engine
from fpharness.storage import atomically
from fpharness.translation.engine import Engine
from fpharness.translation.search import SPARE_TOKENS


class ExportResult(JsonRecord):
    format: str
    precision: str
    weights: str  # in words, which of the run's they are
    bytes: int
    agreement: Agreement
    warnings: list[str]


def export_run(
    run: RunFolder, format_name: str, output: Path, precision: str, checkpoint: str | None, observer: Observer
) -> ExportResult:
    recipe = changed(run.recipe(), {"search.split_sentences": None})
    chosen = choose_format(format_name, precision, recipe.model)
    _refuse_if_taken(output)
    # A checkpoint holds the master weights, so FP32 has them exactly, whatever the run was trained in.
    engine, which = load_engine(
        run, recipe, observer, checkpoint=checkpoint, precision="fp32", device="cpu", beam_size=1
    )
    _make_parent(output)
    with atomically(output) as draft:
        draft.mkdir()
        check = Check(run, engine, recipe, observer)
        instructions = _write(engine, recipe, chosen.name, draft, precision)
        del engine
        agreement, warnings = check.compare(instructions.load_greedy(draft), chosen.runtime, precision)
        readme = instructions.readme(
            name=run.info().name,
            format=chosen.name,
            version=__version__,
            weights=which,
            precision=precision,
            agreement=agreement.describe(),
            warnings=warnings,
        )
        (draft / "README.md").write_text(readme, encoding="utf-8", errors="backslashreplace")
        size = sum(file.stat().st_size for file in draft.iterdir())
        _refuse_if_taken(output)
    return ExportResult(
        format=chosen.name, precision=precision, weights=which, bytes=size, agreement=agreement, warnings=warnings
    )


def _refuse_if_taken(output: Path) -> None:
    if os.path.lexists(output):
        raise InputError(f"{output} exists, and an export overwrites nothing. Name a new folder with --output.")


def _make_parent(output: Path) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}. Choose another --output.") from None


def _write(engine: Engine, recipe: Recipe, format_name: str, folder: Path, precision: str) -> Instructions:
    """Each writer is imported only here, since its library is an extra."""
    assert isinstance(engine.tokenizer, Tokenizer)
    search = recipe.search
    longest = max(search.max_length, search.max_source_length + 2)
    model = PortableModel.of(engine.model, recipe.model, engine.tokenizer, longest)
    if format_name == "ctranslate2":
        from fpharness.run.export.to_ctranslate2 import write_ctranslate2

        write_ctranslate2(model, folder, precision)
    elif format_name == "transformers":
        from fpharness.run.export.to_transformers import write_transformers

        write_transformers(model, search, folder, precision)
    else:
        from fpharness.run.export.to_onnx import write_onnx

        write_onnx(model, folder)
    (folder / "tokenizer.model").write_bytes(model.tokenizer.model)
    return Instructions(
        format_name,
        arch=recipe.model.arch,
        pre_norm=model.pre_norm,
        search=search,
        beam_size=search.beam_size,
        spare=SPARE_TOKENS,
        lowercase=model.tokenizer.lowercase,
        pieces=model.pieces,
        ids=model.vocabulary,
    )
