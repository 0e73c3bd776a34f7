"""The options that several commands share, and the recipe keys that they stand for."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from fpharness.advice.limits import DEFAULT_LOSS_MARGIN
from fpharness.errors import InputError
from fpharness.numerics.modes import MODES
from fpharness.numerics.targets import TARGETS
from fpharness.run.files.folder import refuse_if_in_a_comparison, refuse_if_in_a_run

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


def _combine(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


precision = click.option("--precision", metavar="MODE", help=f"One of {', '.join(MODES)}.")
precision_or_plan = click.option(
    "--precision", metavar="MODE", help=f"A plan's .toml file, such as `advise` writes, or one of {', '.join(MODES)}."
)
layer = click.option(
    "--layer",
    "layers",
    metavar="PATTERN=MODE",
    multiple=True,
    help="Run the matching modules in another mode, as in decoder.attention=fp32. Repeatable; the last match wins.",
)
target = click.option(
    "--target",
    metavar="GPU",
    help=f"Quantize only the layers that training libraries can quantize on this GPU: {', '.join(TARGETS)}.",
)
pretrained = click.option(
    "--pretrained", metavar="NAME_OR_FOLDER", help="Fine-tune a Hugging Face encoder-decoder, like google-t5/t5-small."
)
lora = click.option(
    "--lora", type=COUNT, metavar="RANK", help="Freeze the pretrained model, and train a LoRA adapter of this rank."
)
device = click.option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N. By default, a GPU if there is one.")
checkpoint = click.option(
    "--checkpoint",
    metavar="WHICH",
    help="best, last, or average:N for the mean of the last N checkpoints. By default, the weights that the run's "
    "final test used.",
)
trust_code = click.option(
    "--trust-code", is_flag=True, help="Allow a run or comparison folder to execute the model class or command in it."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
loss_margin = click.option(
    "--loss-margin",
    type=float,
    metavar="X",
    help="The largest acceptable rise in held-out loss, in nats per token or in the unit of a script's loss "
    f"[default: {DEFAULT_LOSS_MARGIN}].",
)
margin = click.option(
    "--margin",
    type=click.FloatRange(0, 100, min_open=True),
    metavar="BLEU",
    help="The largest drop in BLEU that you accept [default: 0.5].",
)


def _set_option(help_text: str) -> Decorator:
    return click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help=help_text)


def _corpus_files(split: str, name: str) -> Decorator:
    files = partial(click.option, metavar="FILE", multiple=True)
    formats = ": TSV, CSV, JSON, TMX, XLIFF, PO, Parquet, xlsx or zip" if split == "train" else ""
    return _combine(
        files(f"--{split}", help=f"The {name} pairs in one file{formats}."),
        files(f"--{split}-src", help=f"Or, the {name} source sentences, one per line."),
        files(f"--{split}-tgt", help="Their translations, one per line."),
    )


data = _combine(
    *(_corpus_files(split, name) for split, name in _SPLITS.items()),
    click.option(
        "--data-dir", metavar="DIR", help="Read the recipe's corpus from this folder, and do not download it."
    ),
    _set_option("Set a recipe key, as in model.dropout=0.1. Repeatable."),
)
recipe_overrides = _combine(
    click.option("--seed", type=int, metavar="N", help="The seed for the initial weights, batch order and dropout."),
    layer,
    target,
    device,
    data,
)
common = _combine(
    click.option("--lr", type=float, metavar="X", help="The learning rate. Short for --set optimizer.lr=X."),
    click.option("--epochs", type=int, metavar="N", help="The number of epochs. Short for --set train.epochs=N."),
    recipe_overrides,
)
inference = _combine(
    click.option(
        "--ensemble",
        type=PATH,
        metavar="RUN",
        multiple=True,
        help="Average the model's probabilities with those of another run that has the same tokenizer. Repeatable.",
    ),
    precision,
    layer,
    device,
    checkpoint,
    _set_option(
        "Set a search.* or score.* key, or one for reading the input, such as data.encoding. A pretrained model also "
        "takes data.source_prefix, tokenizer.source_language, tokenizer.target_language and model.revision. Repeatable."
    ),
    trust_code,
)
decoding = _combine(
    click.option("--beam-size", type=COUNT, metavar="N", help="1 is greedy search. By default, the run's beam size."),
    click.option("--batch-size", type=COUNT, metavar="N", help="The number of sentences to translate at once."),
    click.option("--split-sentences", is_flag=True, help="Split each line into sentences, and translate each one."),
    inference,
)


def recipe_changes(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe keys that the command-line options set, with paths made absolute."""
    from fpharness.translation.recipe.files import anchor_paths, override, parse_assignments, parse_layers

    changes = override(parse_assignments(flags["assignments"]), parse_layers(flags.get("layers", ())))
    shorthands = {key: flags[flag] for flag, key in _FLAG_KEYS.items() if flags.get(flag) not in (None, ())}
    changes = override(changes, shorthands, of_recipe=False)  # the shorthands override --set
    if flags.get("target") == "none":
        changes["precision.target"] = None
    if flags.get("no_eval"):
        changes["train.evaluate"] = False
    if flags.get("data_dir") and not Path(flags["data_dir"]).is_dir():
        raise InputError(f"--data-dir names {flags['data_dir']}, and there is no such folder.")
    return anchor_paths(changes, Path())


def training_changes(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the same keys as ``recipe_changes``, but let ``--precision`` name a plan's file.

    The plan in that file replaces the recipe's own plan.
    """
    from fpharness.keys import BACKWARD, LAYERS, NO_SWITCH, merge, read_toml

    if not (file := flags["precision"] or "").casefold().endswith(".toml"):
        return recipe_changes(flags)
    plan = read_toml(Path(file))
    if other := [key for key in plan if not key.startswith("precision.")]:
        raise InputError(f"--precision takes a file of precision.* keys, but {file} sets {other[0]}. Use --set for it.")
    return merge({LAYERS: None, BACKWARD: None, **NO_SWITCH, **plan}, recipe_changes(flags | {"precision": None}))


def data_changes(flags: dict[str, Any], reason: str) -> dict[str, Any]:
    """Return the keys that say where a run's corpus has moved. For any other key, raise an error with ``reason``."""
    changes = recipe_changes(flags)
    if other := [key for key in changes if not key.startswith("data.")]:
        raise InputError(f"{reason}, so it cannot set {other[0]}. Here, --set takes data.* only.")
    return changes


def refuse_if_in_use(path: Path) -> None:
    """Raise an error if writing to ``path`` would overwrite a file that belongs to a run or a comparison."""
    refuse_if_in_a_run(path)
    refuse_if_in_a_comparison(path)


def check_output(path: Path) -> None:
    """Check ``--output`` up front, so that a bad path does not waste a long computation."""
    refuse_if_in_use(path)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: --output takes a file in a folder that exists.")
