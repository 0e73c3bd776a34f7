"""Times other programs against ours: eole and transformers train on our batches, and CTranslate2 runs our weights."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.real_runs import RELEASE, T5, T5_KEYS, TURNS_PER_ROUND, real_run, released_tree, speed_rows
from benchmarks.rounds import Contender, Rows, median_and_range, time_in_processes
from benchmarks.search import trained_run
from benchmarks.worker import ROOT, run_worker
from fpharness import Translator
from fpharness.advice.limits import DEFAULT_LOSS_MARGIN
from fpharness.kernels.backends.hardware import CPU_HALF_INSTRUCTIONS
from fpharness.kernels.process_settings import tune_process
from fpharness.observer import SILENT
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.export.procedure import export_run
from fpharness.translation.recipe.files import load_recipe, parse_assignments
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import recipe_of
from fpharness.translation.training.feed import Feed, TrainingData
from fpharness.translation.training.pretrained.loading import fetch_tokenizer

Translations = Callable[[], Iterator[list[str]]]  # each next() translates all of the same lines again
_RECIPE = ROOT / "recipes/multi30k-tiny.toml"
_BEAM, _SENTENCES = 5, 128


def _peer(name: str) -> tuple[Path | None, Rows]:
    """Return the path of the program's Python, or None if it is not installed, and a table row that reports this."""
    python = Path(os.environ.get("FPHARNESS_PEERS", ROOT / ".peers"), name, "bin/python").absolute()
    if not python.exists():
        return None, [[f"{name} is missing", "Run scripts/install-peers"]]
    code = f"from importlib.metadata import version; print(version({name!r}))"
    return python, [[f"{name} is version {subprocess.check_output([python, '-c', code], text=True).strip()}"]]


def _eole_settings(recipe: Recipe, folder: Path, mode: str) -> dict[str, Any]:
    model, size, files = recipe.model, recipe.model.hidden_size, str(folder / "vocabulary")
    shape = {"layers": model.layers, "hidden_size": size, "heads": model.heads, "transformer_ff": model.feed_forward}
    shared = {"share_embeddings": True, "share_decoder_embeddings": True, "add_qkvbias": True, "add_ffnbias": True}
    return {
        "data": {"corpus": {"path_src": files, "path_tgt": files}},
        "src_vocab": files,
        "share_vocab": True,
        "src_vocab_size": recipe.tokenizer.vocab_size,
        "model": {
            "architecture": "transformer",
            **shape,
            **shared,
            "embeddings": {"word_vec_size": size, "position_encoding_type": "SinusoidalInterleaved"},
        },
        "training": {
            "model_path": str(folder / mode),
            "train_steps": 10**6,
            "save_checkpoint_steps": 0,
            "num_workers": 0,
            "compute_dtype": mode[-4:],
            "use_amp": mode != "bf16",
            "self_attn_backend": "pytorch",
            "optim": "adam",
            "learning_rate": 1e-4,
            "max_grad_norm": 0,
            "param_init_method": "xavier_uniform",
            "accum_count": [recipe.train.accumulate],
            "normalization": "tokens",
            "dropout": [model.dropout],
            "attention_dropout": [0],
            "label_smoothing": recipe.train.label_smoothing,
        },
    }


def _write_batches(recipe: Recipe, folder: Path) -> None:
    corpus = load_corpus(recipe.data, SILENT)
    tokenizer = (
        fetch_tokenizer(recipe, SILENT) if recipe.model.pretrained else tokenizer_for(corpus, recipe.tokenizer, SILENT)
    )
    data = TrainingData(corpus, tokenizer, recipe, SILENT)
    feed = Feed(data, recipe, recipe.train.accumulate, 0, 1, False)
    updates = (feed.at(position).parts for position in range(len(data.train)))
    torch.save([[(p.batch.source, p.batch.target) for p in parts] for parts in updates], folder / "batches.pt")
    pieces = ["<blank>", "<unk>", "<s>", "</s>", *map(str, range(4, recipe.tokenizer.vocab_size))]  # with our ids
    (folder / "vocabulary").write_text("".join(f"{piece}\t1\n" for piece in pieces), encoding="ascii")


def eole(device: torch.device, rounds: int) -> Rows:
    """Train multi30k-tiny with fpharness, and a model of the same shape with eole, on the same batches."""
    (python, remarks), recipe, runs = _peer("eole"), load_recipe(str(_RECIPE), {}), dict[str, Contender]()
    with tempfile.TemporaryDirectory() as name:
        _write_batches(recipe, folder := Path(name))
        # Without BF16 instructions, eole would take minutes for each turn in BF16.
        bf16_modes = ("amp-bf16", "bf16") if CPU_HALF_INSTRUCTIONS[torch.bfloat16] else ()
        for mode in ("fp32", *bf16_modes) if python and device.type == "cpu" else ():
            settings = json.dumps(_eole_settings(recipe, folder, mode))
            runs[f"eole {mode}"] = partial(run_worker, str(python), "with_eole.py", folder / "batches.pt", settings)
        runs |= {mode: partial(real_run, ROOT, _RECIPE, mode, device) for mode in ("fp32", "bf16")}
        rows = speed_rows(time_in_processes(runs, device, min(rounds, 3), TURNS_PER_ROUND - 1, 1))
    return [["", "Tokens/s", "Against the first"], *rows, *remarks]


def fine_tuning(device: torch.device, rounds: int) -> Rows:
    """Fine-tune t5-small on Multi30k in bf16 on a CPU, against transformers' Seq2SeqTrainer and our last release."""
    cpu, tokens = torch.device("cpu"), 3000
    with tempfile.TemporaryDirectory() as name, released_tree() as old:
        _write_batches(load_recipe("multi30k", parse_assignments(T5_KEYS)), folder := Path(name))
        runs: dict[str, Contender] = {
            "Seq2SeqTrainer": partial(
                run_worker, sys.executable, "with_seq2seq_trainer.py", T5, folder / "batches.pt", tokens
            ),
            RELEASE: partial(real_run, old, "multi30k", "bf16", cpu, tokens, T5_KEYS),
            "bf16": partial(real_run, ROOT, "multi30k", "bf16", cpu, tokens, T5_KEYS),
            "bf16, also in the wo layers": partial(
                real_run, ROOT, "multi30k", "bf16", cpu, tokens, (*T5_KEYS, "precision.layers.*.wo=bf16")
            ),
        }
        results = time_in_processes(runs, cpu, min(rounds, 3), TURNS_PER_ROUND - 1, 1)
    rows = [
        [*row, median_and_range(result.speedup_over(results[RELEASE]))]
        for row, result in zip(speed_rows(results), results.values(), strict=True)
    ]
    return [["", "Tokens/s", "Against the first", "Against the release"], *rows]


def _our_translations(run: Path, lines: list[str], mode: str) -> Iterator[list[str]]:
    tune_process()
    # Otherwise every round would repeat the warning about translations that reach the length limit.
    logging.getLogger("fpharness").addFilter(lambda record: "length limit" not in record.getMessage())
    translator = Translator.load(run, precision=mode, device="cpu", beam_size=_BEAM, batch_size=_SENTENCES)
    while True:
        yield translator.translate(lines)


def _ctranslate2_translations(python: Path, run: RunFolder, lines: list[str], folder: Path) -> dict[str, Translations]:
    export_run(run, "ctranslate2", folder / "model", "fp32", None, DEFAULT_LOSS_MARGIN, SILENT)
    recipe, decoders = recipe_of(run), dict[str, Translations]()
    (folder / "lines").write_text(json.dumps([line.lower() if recipe.tokenizer.lowercase else line for line in lines]))
    search = {"beam_size": _BEAM, "max_batch_size": _SENTENCES, "length_penalty": recipe.search.length_penalty}
    for mode, name in (("fp32", "float32"), ("int8", "int8")):
        settings = json.dumps(
            {"model": {"compute_type": name, "intra_threads": torch.get_num_threads()}, "search": search}
        )
        decoders[f"CTranslate2 {mode}"] = partial(
            run_worker, python, "with_ctranslate2.py", folder / "model", folder / "lines", settings
        )
    return decoders


def _sentence_counts(translations: Translations) -> Iterator[int]:
    return map(len, translations())


def decoding(device: torch.device, rounds: int, run: Path | None = None) -> Rows:
    """Translate a run's test set with beam 5 on the CPU, in each mode. For a Transformer, time CTranslate2 too."""
    folder = RunFolder.open(run or trained_run("multi30k-tiny", {"train.max_updates": 1500}))
    lines, (python, remarks) = folder.read_text(folder.final_split, "src"), _peer("ctranslate2")
    with tempfile.TemporaryDirectory() as name:
        decoders = (
            _ctranslate2_translations(python, folder, lines, Path(name))
            if python and recipe_of(folder).model.arch != "gnmt"
            else {}
        )
        decoders |= {mode: partial(_our_translations, folder.path, lines, mode) for mode in ("fp32", "bf16", "int8")}
        results = time_in_processes(
            {label: partial(_sentence_counts, decoder) for label, decoder in decoders.items()},
            torch.device("cpu"),
            rounds,
            1,
            1,
        )
        outputs = [next(decoder()) for decoder in decoders.values()]
    same = [f"{sum(map(str.__eq__, outputs[0], each)) / len(lines):.1%}" for each in outputs]
    rows = [[*row, share] for row, share in zip(speed_rows(results), same, strict=True)]
    return [["", "Sentences/s", "Against the first", "Same output"], *rows, *remarks]
