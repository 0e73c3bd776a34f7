"""Compare each FP4 recipe's loss gap with the published one: `python -m benchmarks.fp4 FOLDER`.

It trains a small Llama-style language model in each recipe, and in nvfp4 with a late switch to BF16, with three paired
seeds. The comparison stays in the folder, so you can stop the benchmark and continue it. It takes 12 minutes on one
core.
"""

import csv
import os
import statistics
from collections import defaultdict
from pathlib import Path

import click

from benchmarks.forecast import language_model_arguments, run_comparison
from fpharness.cli.output import say_table

UPDATES = 1000
TAILS = (5, 20)  # the percentages of the run that come after a switch to BF16
ARMS = {  # each arm, and the closest recipe in the table of Quartet II (arXiv 2601.22813)
    "amp-bf16+nvfp4": "bnrq bunbiased=sr bscale_override=1 bhadamard_dim=128 bbackward_scheme=Q(E)W_Q(Et)Q(Xt)t",
    "nvfp4+amp-bf16": "forward_main fsquare=True fscale_override=1 fhadamard_dim=1 ffour_over_six=False",
    "nvfp4": "nvidia sfour_over_six=False",
    "nvfp4-4over6": "nvidia sfour_over_six=True",
    "nvfp4-quartet2": "quartetv2 shadamard_dim=128 sdelayed_amax=False sfour_over_six=True",
}


def published_gaps(table: Path) -> dict[str, float]:
    """Return each arm's mean gap to the baseline, over the model sizes and lengths that all the arms have."""
    losses = defaultdict[str, dict[tuple[str, str], float]](dict)
    for row in csv.DictReader(table.read_text().splitlines()):
        losses[row["recipe"]][row["parameters"], row["tokens"]] = float(row["final_loss"])
    shared = set(losses["baseline"]).intersection(*(losses[recipe] for recipe in ARMS.values()))
    return {
        arm: statistics.fmean(losses[recipe][each] - losses["baseline"][each] for each in shared)
        for arm, recipe in ARMS.items()
    }


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    published = published_gaps(Path(os.environ["FPHARNESS_DATA"], "quartet2", "losses.csv"))
    model = language_model_arguments("llama", folder.absolute(), str(UPDATES))
    switches = {folder / f"last-{tail}.toml": UPDATES - UPDATES * tail // 100 for tail in TAILS}
    for file, update in switches.items():
        file.write_text(f'[precision]\nmode = "nvfp4"\nswitch_at = {update}\nswitch_to = "amp-bf16"\n')
    entries = ",".join(["amp-bf16", *ARMS, *map(str, switches)])
    arms, _ = run_comparison(folder / "llama", ["--seeds", "3", "--precision", entries, *model])
    rows = [["Arm", "Our gap", "By seed", "Published gap"]]
    for arm in list(arms)[1:]:
        loss = arms[arm]["held_out_loss"]
        gap = "{difference:+.4f} ({low:+.4f} to {high:+.4f})".format_map(loss)
        by_seed = " ".join(f"{each:+.4f}" for each in loss["by_seed"])
        rows.append([arm, gap, by_seed, f"{published[arm]:+.4f}" if arm in published else ""])
    say_table(rows)


if __name__ == "__main__":
    main()
