"""From a run to a checked folder: refuse, write, check, and only then give it its name."""

import os
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

from fpharness import __version__
from fpharness.data.hub import using_transformers
from fpharness.errors import InputError
from fpharness.export.check import Agreement, Check
from fpharness.export.formats import choose_format
from fpharness.export.writers import write_export
from fpharness.json_record import JsonRecord
from fpharness.observer import Observer
from fpharness.recipe.files import changed
from fpharness.run.folder import RunFolder
from fpharness.storage import atomically
from fpharness.training.stored.opening import recipe_of
from fpharness.training.stored.translator import load_engine
from fpharness.translation.engine import Engine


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
    recipe = changed(recipe_of(run), {"search.split_sentences": False})
    chosen = choose_format(format_name, precision, recipe.model)
    _refuse_if_taken(output)
    # A checkpoint holds the master weights, so FP32 has them exactly, whatever the run was trained in.
    engine, which = load_engine(
        run, recipe, observer, checkpoint=checkpoint, precision="fp32", device="cpu", beam_size=1
    )
    _make_parent(output)
    in_transformers = recipe.model.pretrained or chosen.name == "transformers"
    with atomically(output) as draft, using_transformers("Cannot export") if in_transformers else nullcontext():
        draft.mkdir()
        check = Check(run, engine, recipe, observer)
        instructions = write_export(engine, recipe, chosen.name, draft, precision)
        risks = _overflow_risks(engine, chosen.name, precision)
        del engine
        agreement, warnings = check.compare(instructions.load_greedy(draft), chosen.runtime, precision)
        warnings += risks
        readme = instructions.readme(
            name=run.path.resolve().name,
            format=chosen.name,
            version=__version__,
            weights=which,
            agreement=agreement.describe(),
            warnings=warnings,
        )
        (draft / "README.md").write_text(readme, encoding="utf-8", errors="backslashreplace")
        for file in draft.iterdir():  # safetensors makes its file private, and a server may run as another user
            shutil.copymode(draft / "README.md", file)
        size = sum(file.stat().st_size for file in draft.iterdir())
        _refuse_if_taken(output)
    return ExportResult(
        format=chosen.name, precision=precision, weights=which, bytes=size, agreement=agreement, warnings=warnings
    )


def _overflow_risks(engine: Engine, format_name: str, precision: str) -> list[str]:
    """What the check cannot see, since on a CPU CTranslate2 computes in FP32 from the rounded weights."""
    kept = getattr(engine.model, "_keep_in_fp32_modules", None)
    if not (kept and (format_name, precision) == ("ctranslate2", "fp16")):
        return []
    return [
        f"This model needs {', '.join(sorted(kept))} in FP32, by its own list. On a GPU, CTranslate2 will compute all "
        "of it in FP16, which may overflow; the check ran on a CPU, in FP32. bf16 and int8 have no such risk."
    ]


def _refuse_if_taken(output: Path) -> None:
    if os.path.lexists(output):
        raise InputError(f"{output} exists, and an export overwrites nothing. Name a new folder with --output.")


def _make_parent(output: Path) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}. Choose another --output.") from None
