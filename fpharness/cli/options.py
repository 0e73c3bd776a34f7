"""The options that several commands share, and the recipe keys that they stand for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fpharness.errors import InputError
from fpharness.numerics.modes import MODES
from fpharness.numerics.targets import TARGETS

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1)

_SPLITS = {"train": "training", "val": "validation", "test": "test"}
_FLAG_KEYS = {
    "seed": "seed",
    "precision": "precision.mode",
    "target": "precision.target",
    "data_dir": "data.dir",
    "init_from": "train.init_from",
    "pretrained": "model.pretrained",
    "lora": "train.lora",
    "lr": "optimizer.lr",
    "epochs": "train.epochs",
    **{split + side: f"data.{split}{side}" for split in _SPLITS for side in ("", "_src", "_tgt")},
}


def _all(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


precision = click.option("--precision", metavar="P", help=f"One of {', '.join(MODES)}.")
layer = click.option(
    "--layer",
    "layers",
    metavar="PATTERN=MODE",
    multiple=True,
    help="Another precision for some modules, as in --layer decoder.attention=fp32. Repeatable; the last match wins.",
)
target = click.option(
    "--target", metavar="GPU", help=f"Narrow only what a training library can there: one of {', '.join(TARGETS)}."
)
pretrained = click.option(
    "--pretrained",
    metavar="NAME_OR_FOLDER",
    help="Fine-tune a Hugging Face encoder-decoder, such as google-t5/t5-small.",
)
lora = click.option(
    "--lora",
    type=COUNT,
    metavar="RANK",
    help="Freeze the pretrained model, and train an adapter of this rank, such as 8.",
)
device = click.option("--device", metavar="D", help="cpu, cuda or cuda:N. By default, a GPU if there is one.")
checkpoint = click.option(
    "--checkpoint", type=click.Choice(["best", "last"]), help="By default, the final test's weights."
)
trust_code = click.option("--trust-code", is_flag=True, help="Run the model class or the command that a folder names.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
margin = click.option(
    "--margin",
    type=click.FloatRange(0, 100, min_open=True),
    metavar="BLEU",
    help="The difference that matters [default: 0.5].",
)


def _assignments(text: str) -> Decorator:
    return click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help=text)


data = _all(
    *(
        click.option(f"--{split}{side}", metavar="FILE", multiple=True, help=text.format(name))
        for split, name in _SPLITS.items()
        for side, text in (
            ("-src", "The {} sources, one to a line."),
            ("-tgt", "Their translations."),
            ("", "One {} file with both sides: TSV, CSV, JSON, TMX, XLIFF, PO, Parquet, xlsx or a zip."),
        )
    ),
    click.option("--data-dir", metavar="DIR", help="A folder that holds the recipe's downloads, for working offline."),
    _assignments("Set a recipe key, as in --set optimizer.lr=0.001. Repeatable."),
)
recipe_overrides = _all(
    click.option("--seed", type=int, metavar="N", help="The seed for the initial weights, batch order and dropout."),
    layer,
    target,
    device,
    data,
)
common = _all(
    click.option("--lr", type=float, metavar="X", help="The learning rate. Short for --set optimizer.lr=X."),
    click.option("--epochs", type=int, metavar="N", help="The number of epochs. Short for --set train.epochs=N."),
    recipe_overrides,
)
inference = _all(
    click.option(
        "--ensemble",
        type=PATH,
        metavar="RUN",
        multiple=True,
        help="Average the probabilities with those of another run, of the same tokenizer. Repeatable.",
    ),
    precision,
    layer,
    device,
    checkpoint,
    _assignments("Set data.encoding, or a key of search or score."),
    trust_code,
)
decoding = _all(
    click.option("--beam-size", type=COUNT, metavar="N", help="1 is greedy. By default, the run's."),
    click.option("--batch-size", type=COUNT, metavar="N", help="Sentences to translate at once."),
    click.option("--split-sentences", is_flag=True, help="Translate each sentence of a line by itself."),
    inference,
)


def recipe_changes(flags: dict[str, Any]) -> dict[str, Any]:
    """The recipe keys that the flags set, with paths made absolute."""
    from fpharness.translation.recipe.files import anchor_paths, override, parse_assignments, parse_layers

    changes = override(parse_assignments(flags["assignments"]), parse_layers(flags.get("layers", ())))
    shorthands = {key: flags[flag] for flag, key in _FLAG_KEYS.items() if flags.get(flag) not in (None, ())}
    changes = override(changes, shorthands, of_recipe=False)  # as if each were a last --set
    if flags.get("target") == "none":
        changes["precision.target"] = None
    if flags.get("no_eval"):
        changes["train.evaluate"] = False
    if flags.get("data_dir") and not Path(flags["data_dir"]).is_dir():
        raise InputError(f"--data-dir names {flags['data_dir']}, and there is no such folder.")
    return anchor_paths(changes, Path())


def refuse_if_in_use(path: Path) -> None:
    """No output may take the place of a file of a run or a comparison."""
    from fpharness.run.files.folder import refuse_if_in_a_comparison, refuse_if_in_a_run

    refuse_if_in_a_run(path)
    refuse_if_in_a_comparison(path)


def check_output(path: Path) -> None:
    """Refuse before the work, not after it."""
    refuse_if_in_use(path)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: --output takes a file in a folder that exists.")
