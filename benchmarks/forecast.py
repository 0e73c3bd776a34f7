"""Check the accuracy of `compare --horizon`: `python -m benchmarks.forecast FOLDER`.

It forecasts each arm's loss gap from runs an eighth as long, and then measures that gap at the full length. The
comparisons stay in the folder, so you can stop the benchmark and continue it. It takes two hours on one core.
"""

import csv
import json
import math
import os
import random
import statistics
import subprocess
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from fpharness.cli.output import say, say_table
from fpharness.compare.forecast.extrapolation import BaselineLosses, Growth

MODEL_FILES = Path(__file__).with_name("forecast_models")


@dataclass(frozen=True)
class Model:
    updates: int
    unseen: bool  # True if this model was not used to calibrate the forecast's constants


MODELS = {
    "gpt": Model(4800, unseen=False),
    "transformer": Model(3200, unseen=False),
    "llama": Model(4800, unseen=True),
    "gnmt": Model(3200, unseen=True),
}


def _corpus() -> Path:
    return Path(os.environ["FPHARNESS_DATA"], "tatoeba", "deu-eng.zip")


def language_model_text(folder: Path) -> Path:
    if not (text := folder / "tatoeba.txt").exists():
        lines = zipfile.ZipFile(_corpus()).read("deu.txt").splitlines(keepends=True)
        random.Random(0).shuffle(lines)  # the corpus is sorted by length
        text.write_bytes(b"".join(lines))
    return text


def language_model_command(name: str, folder: Path, updates: str) -> list[str]:
    return [sys.executable, str(MODEL_FILES / "language_model.py"), name, str(language_model_text(folder)), updates]


def language_model_arguments(name: str, folder: Path, updates: str) -> list[str]:
    """Return the final arguments for ``compare``: keep the output layer in BF16, and train this language model."""
    return ["--layer", "head=amp-bf16", "--", *language_model_command(name, folder, updates)]


def _arguments(name: str, folder: Path, updates: str) -> list[str]:
    """Return the arguments with which ``compare`` trains the model. A script gets ``updates`` in its command."""
    arms = f"fp32,{'bf16,' * MODELS[name].unseen}fp8,mxfp6,nvfp4,{MODEL_FILES / 'int4-moments.toml'}"
    if (recipe := MODEL_FILES / f"{name}.toml").exists():
        return ["--precision", arms, str(recipe), "--train", str(_corpus())]
    return ["--precision", arms, *language_model_arguments(name, folder, updates)]


def run_comparison(out: Path, arguments: list[str]) -> tuple[dict[str, Any], float]:
    """Run a comparison unless it has finished already. Return its arms, and the CPU seconds that it took."""
    if not (timing := out.with_suffix(".seconds")).exists():
        before, command = os.times(), [sys.executable, "-m", "fpharness", "compare", "--out", str(out), *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"})
        timing.write_text(str(sum(os.times()[2:4]) - sum(before[2:4])))
    return json.loads((out / "comparison.json").read_bytes())["modes"], float(timing.read_text())


def _rows_of(name: str, folder: Path) -> Iterator[list[str]]:
    model = MODELS[name]
    seeds = ["--seeds", "3" if model.unseen else "2"]
    whole, whole_seconds = run_comparison(
        folder / f"{name}-whole", [*seeds, *_arguments(name, folder, str(model.updates))]
    )
    lengths = ["--updates", str(model.updates // 8), "--horizon", str(model.updates)]
    short, seconds = run_comparison(
        folder / f"{name}-forecast", [*seeds, *lengths, *_arguments(name, folder, "{updates}")]
    )
    for label in list(whole)[1:]:
        forecast, measured = short[label]["forecast"], whole[label]["held_out_loss"]
        gap, error = measured["difference"], abs(forecast["difference"] - measured["difference"])
        yield [
            f"{name}, {label}",
            "{difference:+.4f} ({low:+.4f} to {high:+.4f})".format_map(forecast),
            forecast["verdict"],
            f"{gap:+.4f} ± {statistics.stdev(measured['by_seed']) / len(measured['by_seed']) ** 0.5:.4f}",
            measured["verdict"],
            "yes" if forecast["low"] <= gap <= forecast["high"] else "NO",
            "yes" if error <= max(0.3 * abs(gap), 0.004) else "NO",
            f"{seconds / whole_seconds:.0%}",
        ]


def published_errors(table: Path) -> dict[str, float]:
    """Forecast the longest runs of Quartet II (arXiv 2601.22813) from its shortest, and return the mean errors."""
    losses = defaultdict[tuple[str, str], dict[int, float]](dict)
    for row in csv.DictReader(table.read_text().splitlines()):
        losses[row["recipe"], row["parameters"]][int(row["tokens"])] = float(row["final_loss"])
    errors = defaultdict[str, list[float]](list)
    for (recipe, size), arm in losses.items():
        baseline = losses["baseline", size]
        if recipe == "baseline" or len(lengths := sorted(arm.keys() & baseline.keys())) < 6:
            continue
        gaps = [arm[each] - baseline[each] for each in lengths]
        curve = BaselineLosses(*(baseline[each] for each in lengths[:3]))
        growth, doublings = Growth(gaps[1], gaps[2]), math.log2(lengths[-1] / lengths[2])
        known_falls = (curve.full - baseline[lengths[-1]]) / curve.fall
        forecasts = {
            "with the baseline's final loss": growth.after(doublings, curve, falls=known_falls).mean,
            "without it": growth.after(doublings, curve).mean,
            "if the gap stayed as it is": gaps[2],
        }
        for method, gap in forecasts.items():
            errors[method].append(abs(gap - gaps[-1]))
    return {method: statistics.fmean(each) for method, each in errors.items()}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
def main(folder: Path, names: tuple[str, ...]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    header = ["", "Forecast", "Its verdict", "Measured", "Its verdict", "In interval", "Close", "CPU time"]
    say_table([header, *(row for name in names or MODELS for row in _rows_of(name, folder.absolute()))])
    if (table := Path(os.environ["FPHARNESS_DATA"], "quartet2", "losses.csv")).exists():
        for method, error in published_errors(table).items():
            say(f"Mean error on the published table, {method}: {error:.4f}")


if __name__ == "__main__":
    main()
