"""The steps of an export: write the model to a temporary folder, check it in its runtime, and add the README."""

import shutil
from pathlib import Path

from fpharness import __version__
from fpharness.compare.results.result import HeldOutLoss
from fpharness.deploy.exporting import export_folder, refuse_if_exists
from fpharness.json_record import JsonRecord
from fpharness.observer import Observer
from fpharness.precision.planning import own_list
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.export.check import Agreement, Check
from fpharness.translation.export.formats import choose_format
from fpharness.translation.export.instructions import Instructions
from fpharness.translation.export.served import Served, runtime_of
from fpharness.translation.export.writers.portable import PortableModel
from fpharness.translation.recipe.files import changed
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine
from fpharness.translation.stored.opening import recipe_of
from fpharness.translation.stored.translator import load_engine


class ExportResult(JsonRecord):
    format: str
    precision: str
    weights: str  # which checkpoint was exported, such as "the last weights (update 800)"
    bytes: int
    held_out_loss: HeldOutLoss  # measured in the export's runtime, against ours in FP32
    agreement: Agreement
    warnings: list[str]


def describe_verdict(loss: HeldOutLoss) -> str:
    return f"Against fpharness in fp32, on held-out text, the export's verdict is {loss.verdict}. {loss.reason}"


def export_run(
    run: RunFolder,
    format_name: str,
    output: Path,
    precision: str,
    checkpoint: str | None,
    margin: float,
    observer: Observer,
) -> ExportResult:
    recipe = changed(recipe_of(run), {"search.split_sentences": False})
    runtime = choose_format(format_name, precision, recipe.model).runtime
    refuse_if_exists(output)
    # A checkpoint holds the master weights, so loading it in FP32 is exact, whatever precision the run trained in.
    engine, weights = load_engine(
        run, recipe, observer, checkpoint=checkpoint, precision="fp32", device="cpu", beam_size=1
    )
    with export_folder(output) as draft, runtime_of(format_name, bool(recipe.model.pretrained), "Cannot export"):
        check, tokenizer = Check(run, engine, recipe, observer), engine.tokenizer
        _write(engine, recipe, format_name, draft, precision)
        instructions = Instructions(engine, recipe, format_name, precision)
        risks = _overflow_risks(engine, format_name, precision)
        del engine  # free our model before loading the export
        served = Served(instructions, draft, tokenizer, beam_size=1)
        agreement, warnings = check.compare(served, runtime, precision)
        loss = check.judge(served, margin)
        if loss.verdict in ("worse", "diverged"):
            warnings.append(f"By its held-out loss, this export is {loss.verdict}. Choose a higher --precision.")
        warnings += risks
        readme = instructions.readme(
            name=run.path.resolve().name,
            version=__version__,
            weights=weights,
            verdict=describe_verdict(loss),
            agreement=agreement.describe(),
            warnings=warnings,
        )
        (draft / "README.md").write_text(readme, encoding="utf-8", errors="backslashreplace")
        for file in draft.iterdir():  # safetensors makes its file owner-only, but a server may run as another user
            shutil.copymode(draft / "README.md", file)
        return ExportResult(
            format=format_name,
            precision=precision,
            weights=weights,
            bytes=sum(file.stat().st_size for file in draft.iterdir()),
            held_out_loss=loss,
            agreement=agreement,
            warnings=warnings,
        )


def _write(engine: Engine, recipe: Recipe, format_name: str, folder: Path, precision: str) -> None:
    """Write the model and its tokenizer. Each writer is imported only when needed, because its library is optional."""
    search = engine.search.model_copy(update={"beam_size": recipe.search.beam_size})
    if not isinstance(engine.tokenizer, Tokenizer):
        from fpharness.translation.export.writers.pretrained import write_pretrained

        write_pretrained(engine, search, format_name, folder, precision)
        return
    longest = max(search.max_length, search.max_source_length + 2)
    model = PortableModel.of(engine.model, recipe.model, engine.tokenizer, longest)
    if format_name == "ctranslate2":
        from fpharness.translation.export.writers.to_ctranslate2 import write_ctranslate2

        write_ctranslate2(model, folder, precision)
    elif format_name == "transformers":
        from fpharness.translation.export.writers.to_transformers import write_transformers

        write_transformers(model, search, folder, precision)
    else:
        from fpharness.translation.export.writers.to_onnx import write_onnx

        write_onnx(model, folder)
    (folder / "tokenizer.model").write_bytes(model.tokenizer.model)


def _overflow_risks(engine: Engine, format_name: str, precision: str) -> list[str]:
    """Warn of FP16 overflow on a GPU. The check cannot detect it, because on a CPU CTranslate2 computes in FP32."""
    kept = own_list(engine.model)
    if not (kept and (format_name, precision) == ("ctranslate2", "fp16")):
        return []
    return [
        f"This model needs {', '.join(kept)} in FP32. On a GPU, CTranslate2 computes the whole model in FP16, which "
        "may overflow. The check ran on a CPU in FP32, so it cannot show this. bf16 and int8 have no such risk."
    ]
