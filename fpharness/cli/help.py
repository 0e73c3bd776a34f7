"""The layout of ``--help``: the groups of commands and options, and each command's summary and examples."""

from functools import partial

import click

COMMAND_GROUPS = {
    "Choose a precision": {
        "compare": "Train in several precisions, and give each one a verdict.",
        "advise": "Predict how few bits each layer of a trained run needs.",
        "report": "Write a report, table or figure for comparisons or runs.",
        "replay": "Repeat a skipped batch, and explain why it overflowed.",
    },
    "Train a translation model": {
        "train": "Train a translation model, and score it on its test set.",
        "check": "Inspect a parallel corpus before you train on it.",
        "recipes": "List the built-in recipes, or print one as TOML.",
        "reproduce": "Train a recipe, and check that it gets its expected score.",
    },
    "Use a trained model": {
        "translate": "Translate text, line by line.",
        "evaluate": "Measure BLEU and chrF, and compare systems or precisions.",
        "score": "Print the log-probability of given translations.",
        "export": "Export to CTranslate2, transformers, ONNX or torchao.",
    },
}

OPTION_GROUPS = {
    "Precision": "--precision --layer --target",
    "Verdicts": "--seeds --settle --sweep --loss-margin --margin",
    "Length": "--updates --horizon",
    "Input and output": "--attempt --input --src --tgt --ref --out --resume --format --output --json",
    "Training": "--lr --epochs --no-eval",
    "Corpus": "--train --train-src --train-tgt --val --val-src --val-tgt --test --test-src --test-tgt --data-dir",
    "Model": "--checkpoint --ensemble --init-from --pretrained --lora",
    "Search": "--beam-size --n-best --batch-size --split-sentences",
    "Sampling": "--sample --temperature --top-k",
    "Hardware": "--device --nproc --jobs",
    "General": "--seed --set --set-for --trust-code --all --help",
}
_LONGEST_FLAT_LIST = 8  # a command with more options shows them under the headings above

EXAMPLES = {
    "compare": (
        "fpharness compare --precision fp32,bf16,fp8 -- python train.py",
        "fpharness compare multi30k --precision fp32,fp8 --updates 800 --horizon 6356",
        "fpharness compare multi30k-quick --precision fp32,control,fp16,amp",
        "fpharness compare --train pairs.tsv --precision fp32,bf16 --epochs 2",
    ),
    "advise": (
        "fpharness advise runs/demo",
        "fpharness advise runs/demo --target h100 --output h100.toml",
        "fpharness advise runs/demo --target b200 --horizon 8000",
    ),
    "report": (
        "fpharness report runs/demo runs/fp16",
        "fpharness report runs/demo runs/fp16 --output table.md",
    ),
    "replay": (
        "fpharness replay runs/fp16",
        "fpharness replay runs/fp16 --attempt 3",
    ),
    "train": (
        "fpharness train --out runs/demo",
        "fpharness train --precision fp16 --out runs/fp16",
        "fpharness train --precision fp8 --target h100 --out runs/fp8",
        "fpharness train --train pairs.tsv --lr 0.001 --epochs 2 --out runs/mine",
        "fpharness train --resume --epochs 3 --out runs/mine",
    ),
    "check": (
        "fpharness check --train pairs.tsv",
        "fpharness check --train-src text.en --train-tgt text.de",
    ),
    "recipes": (
        "fpharness recipes",
        "fpharness recipes small > my-recipe.toml",
    ),
    "reproduce": (
        "fpharness reproduce demo",
        "fpharness reproduce multi30k --precision fp16",
    ),
    "translate": (
        "echo 'The dog sees a cat.' | fpharness translate runs/demo",
        "fpharness translate runs/demo --input text.en --output translated.de",
    ),
    "evaluate": (
        "fpharness evaluate runs/demo --src text.en --ref text.de",
        "fpharness evaluate runs/baseline runs/new --output table.tex",
        "fpharness evaluate runs/demo --precision fp32,fp16,int8",
    ),
    "score": ("fpharness score runs/demo --src text.en --tgt text.de",),
    "export": (
        "fpharness export runs/demo --format onnx --output demo-onnx",
        "fpharness export runs/fp8 --format torchao --output fp8-plan",
    ),
}


class GroupWithHeadings(click.Group):
    """A click group that lists its commands under headings, and adds option headings and examples to their help."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        super().add_command(cmd, name)
        cmd.format_options = partial(_write_options_and_examples, cmd)  # type: ignore[method-assign]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, summaries in COMMAND_GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])


def _write_options_and_examples(command: click.Command, ctx: click.Context, formatter: click.HelpFormatter) -> None:
    options = [param for param in command.get_params(ctx) if isinstance(param, click.Option)]
    rows = {max(option.opts, key=len): row for option in options if (row := option.get_help_record(ctx))}
    groups = {}
    if len(rows) > _LONGEST_FLAT_LIST:
        for heading, flags in OPTION_GROUPS.items():
            groups[heading] = [rows.pop(flag) for flag in flags.split() if flag in rows]
    groups["Options"] = list(rows.values())
    for heading, group in groups.items():
        if group:
            with formatter.section(heading):
                formatter.write_dl(group)
    with formatter.section("Examples"):
        for example in EXAMPLES[str(command.name)]:
            formatter.write(f"  {example}\n")
