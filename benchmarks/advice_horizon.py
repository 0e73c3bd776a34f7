"""Test the plan of `advise --horizon` at its full length: `python -m benchmarks.advice_horizon FOLDER`.

It trains a small GPT for an eighth of the horizon, and asks for advice with the default modes and margin. It then
compares that plan and uniform nvfp4 with amp-bf16 at the horizon, and adds seeds until the verdicts are settled. The
comparison stays in the folder, so you can stop the benchmark and continue it. It takes half an hour on one core.
"""

from contextlib import chdir
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks.forecast import language_model_command, language_model_text, run_comparison
from benchmarks.forecast_models import language_model
from fpharness.advice.limits import USUAL_REACH
from fpharness.advice.result import Advice
from fpharness.cli.output import say_paragraph, say_table

HORIZON = 4000


def advice_in(folder: Path) -> Advice:
    """Return the advice, and leave its plan in advised.toml. A folder that has advice already keeps it."""

    def ask(advise: Any) -> None:
        advice = advise(horizon=HORIZON)
        advice.save("advised.toml")
        record.write_text(advice.details.model_dump_json())

    if not (record := folder / "advice.json").exists():
        torch.set_num_threads(1)
        with chdir(folder):
            language_model.main("gpt", language_model_text(folder), HORIZON // USUAL_REACH, ask)
    return Advice.model_validate_json(record.read_text())


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path, resolve_path=True))
def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    advice = advice_in(folder)
    options = ["--precision", f"amp-bf16,{folder / 'advised.toml'},nvfp4", "--updates", str(HORIZON), "--settle", "120"]
    arms, _ = run_comparison(folder / "gpt", [*options, "--", *language_model_command("gpt", folder, "{updates}")])
    predicted = {"advised": (advice.plan.share_by_bits.get(4, 0), advice.plan.forecast)}
    predicted["nvfp4"] = 1, advice.modes["nvfp4"]
    rows = [["Arm", "FLOPs in 4 bits", "Predicted gap", "Measured gap", "Seeds", "Verdict"]]
    for arm, (share, forecast) in predicted.items():
        loss = arms[arm]["held_out_loss"]
        gaps = (
            "{predicted_difference:+.4f} ({low:+.4f} to {high:+.4f})".format_map(dict(forecast)),
            "{difference:+.4f} ({low:+.4f} to {high:+.4f})".format_map(loss),
        )
        rows.append([arm, f"{share:.1%}", *gaps, str(len(loss["by_seed"])), loss["verdict"]])
    say_paragraph(advice.answer)
    say_table(rows)


if __name__ == "__main__":
    main()
