"""Times what a user waits for: each command and Python entry point, and a whole comparison."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.real_runs import RELEASE, released_tree
from benchmarks.rounds import Rows, median_and_range
from benchmarks.worker import ROOT
from examples import gpt
from fpharness import Run, Translator
from fpharness.errors import RunError
from fpharness.observer import SILENT
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.recipe.files import load_recipe

_GPT = ROOT / "examples/gpt.py"
_TRAIN = "train small-transformer --val 100.tsv --no-eval --set tokenizer.vocab_size=2000"
_NARROW = "--set model.hidden_size=96 --set model.layers=2 --set model.feed_forward=192"
_WIDE = "--set model.hidden_size=768 --set model.layers=6 --set model.feed_forward=3072"
_UPDATES = "--set train.min_updates=1 --set train.max_updates="
_COMPARE = (
    f"compare --precision fp32,nvfp4 --updates 40 --out gpt -- python {shlex.quote(str(_GPT))} --updates {{updates}}"
)

# Each command may use the files that the earlier ones wrote.
_COMMANDS = {
    "--help": "--help",
    "recipes": "recipes",
    "check, 100 pairs": "check --train 100.tsv",
    "check, 100,000 pairs": "check --train 100000.tsv",
    "train, 1 update of 58M parameters, 100 pairs": f"{_TRAIN} {_WIDE} {_UPDATES}1 --train 100.tsv --out wide",
    "train, 300 updates of 0.6M, 100,000 pairs": f"{_TRAIN} {_NARROW} {_UPDATES}300 --train 100000.tsv --out run",
    "replay, the first attempt": "replay run --attempt 1",
    "translate, 1 line": "translate run --input 1.src",
    "translate, 100,000 lines": "translate run --input 100000.src",
    "score, 1 pair": "score run --src 1.src --tgt 1.ref",
    "score, 100,000 pairs": "score run --src 100000.src --tgt 100000.ref",
    "evaluate, 100 pairs": "evaluate run --src 100.src --ref 100.ref",
    "evaluate, 10,000 pairs": "evaluate run --src 10000.src --ref 10000.ref",
    "export, 0.6M parameters": "export run --format ctranslate2 --output narrow-export",
    "export, 58M parameters": "export wide --format ctranslate2 --output wide-export",
    "advise, 2 modes": "advise run --precision fp8,nvfp4 --output two.toml",
    "advise, 7 modes": "advise run --output seven.toml",
    "compare, 6 runs of 40 updates": _COMPARE,
    "compare, adding a forecast": "compare --out gpt --horizon 320 --trust-code",
    "report, 1 run": "report run --output run.html",
    "report, that forecast": "report gpt --output gpt.html",
}


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def _python(arguments: str, folder: Path, tree: Path = ROOT) -> None:
    """Run Python in ``folder``, with the fpharness in ``tree`` and an empty cache."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "PYTHONPATH": str(tree), "FPHARNESS_CACHE": str(folder / "cache")}
    command = [sys.executable, *shlex.split(arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunError(f"python {arguments} failed:\n{done.stderr[-2000:]}")


def _write_corpora(folder: Path) -> None:
    """Write parts of Multi30k, or copies of it. A number at the end of each line keeps the lines distinct."""
    corpus = list(load_corpus(load_recipe("multi30k", {}).data, SILENT).train)
    for size in (1, 100, 10_000, 100_000):
        copies = enumerate(islice(cycle(corpus), size))
        pairs = [[f"{' '.join(side.split())} {index // len(corpus)}" for side in pair] for index, pair in copies]
        for suffix, template in {"tsv": "{0}\t{1}\n", "src": "{0}\n", "ref": "{1}\n"}.items():
            (folder / f"{size}.{suffix}").write_text("".join(template.format(*pair) for pair in pairs), "utf-8")


def _entry_points(folder: Path) -> dict[str, float]:
    seconds, model = {}, gpt.GPT()
    rows = torch.randint(256, (100_000, 9))

    def losses(batch: Tensor) -> Tensor:
        return -model(batch[:, :-1]).log_softmax(2).gather(2, batch[:, 1:, None]).mean((1, 2))

    run, optimizer = Run(folder / "script", precision="bf16"), torch.optim.AdamW(model.parameters())
    seconds["run.start"] = _seconds(run.start)
    seconds["run.wrap and the first step"] = _seconds(lambda: run.wrap(model).step(losses(rows[:8]).mean(), optimizer))
    for size in (100, 100_000):
        seconds[f"run.validate, {size:,} examples"] = _seconds(run.validate, losses, rows[:size].split(256))
    seconds["run.advise"] = _seconds(run.advise, losses, rows.split(64))
    seconds["run.finish"] = _seconds(run.finish)
    seconds["Translator.load, 58M parameters"] = _seconds(Translator.load, folder / "wide")
    translator, lines = Translator.load(folder / "run"), (folder / "10000.src").read_text("utf-8").splitlines()
    for name, size in {"the first line": 1, "another line": 1, "10,000 lines": 10_000}.items():
        seconds[f"Translator.translate, {name}"] = _seconds(translator.translate, lines[:size])
    return seconds


def commands(device: torch.device, rounds: int) -> Rows:
    """Run each command and Python entry point once, on a small and a large input."""
    with tempfile.TemporaryDirectory() as name:
        _write_corpora(folder := Path(name))
        unit = _seconds(_python, "-c 'import torch'", folder)
        seconds = {what: _seconds(_python, f"-m fpharness {line}", folder) for what, line in _COMMANDS.items()}
        seconds |= _entry_points(folder)
    rows = [[what, f"{each:.2f}", f"{each / unit:.1f}"] for what, each in seconds.items()]
    return [["", "Seconds", "Against importing torch"], *rows]


def answer(device: torch.device, rounds: int) -> Rows:
    """Compare the example's GPT in four modes with three seeds, against the last release with its default options."""
    with released_tree() as old:
        contenders = {RELEASE: (old, ""), "now": (ROOT, ""), "now, with --jobs 2": (ROOT, "--jobs 2")}
        seconds = {name: list[float]() for name in contenders}
        for name, (tree, options) in [*contenders.items()] * min(rounds, 2):
            script = shlex.quote(str(tree / "examples/gpt.py"))
            line = f"-m fpharness compare --precision fp32,bf16,fp8,mxfp4 {options} -- python {script}"
            with tempfile.TemporaryDirectory() as folder:
                seconds[name].append(_seconds(_python, line, Path(folder), tree))
    speedups = {name: [a / b for a, b in zip(seconds[RELEASE], each, strict=True)] for name, each in seconds.items()}
    rows = [[name, median_and_range(seconds[name], ".0f"), median_and_range(speedups[name])] for name in seconds]
    return [["", "Seconds", "Speed against the release"], *rows]
