"""``evaluate``."""

from typing import Any

import click

from fpharness.cli import options
from fpharness.cli.output import say_json, say_scores
from fpharness.cli.translation import load_model, open_run
from fpharness.errors import InputError


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--src", metavar="FILE", help="Source sentences. By default, the run's test set.")
@click.option("--ref", metavar="FILE", help="Their reference translations.")
@options.as_json
@options.decoding
def evaluate(src: str | None, ref: str | None, as_json: bool, **flags: Any) -> None:
    """Score a trained run with BLEU and chrF."""
    from fpharness.cli.display import Display
    from fpharness.data.readers import read_aligned
    from fpharness.translation.scoring import score

    run, recipe = open_run(flags)
    if src and ref:
        rows = list(read_aligned(src, ref, recipe.data.encoding))
        sources, references, name = [row.source for row in rows], [row.target for row in rows], src
    elif src or ref:
        raise InputError("Give --src and --ref together.")
    else:
        sources, references = (run.read_text(run.final_split, kind) for kind in ("src", "ref"))
        name = "the run's test set" if run.final_split == "test" else "the validation set, as the run has no test set"
    if not sources:
        raise InputError(f"{src} is empty, so there is nothing to score.")
    with Display() as display:
        engine, which = load_model(run, recipe, flags, display)
        display.note(f"Scoring {which} in {engine.precision} on {name} ({len(sources):,} sentences).")
        scores = score(engine.translate(sources, display), references, recipe.score)
    (say_json if as_json else say_scores)(scores)
