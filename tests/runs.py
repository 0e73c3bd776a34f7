"""Making tiny runs, and reading what they wrote."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fpharness.translation.data.demo import demo_corpus

TINY = """
[data]
train_src = "train.en"
train_tgt = "train.de"
val_src = "val.en"
val_tgt = "val.de"
test_src = "test.en"
test_tgt = "test.de"

[tokenizer]
vocab_size = 600

[model]
hidden_size = 24
layers = 2
dropout = 0.1
attention = "dot"
tie_classifier = true
embedding_scale = 8
first_residual = 2
output_layer = true

[train]
max_updates = 12
batch_sentences = 16
loss_per = "token"

[optimizer]
lr = 0.02

[schedule]
name = "linear"
warmup = 3
"""


class Outcome(NamedTuple):
    out: str
    err: str


def write_tiny_recipe(folder):
    """161 training pairs, so that an epoch has ten batches of 16 and one of a single pair."""
    pairs = [pair for pair in demo_corpus()["train"] if len(pair[0]) < 40]
    for split, part in (("train", pairs[:161]), ("val", pairs[200:215]), ("test", pairs[300:325])):
        for side, language in enumerate(("en", "de")):
            (folder / f"{split}.{language}").write_text("".join(pair[side] + "\n" for pair in part), encoding="utf-8")
    (folder / "tiny.toml").write_text(TINY)
    return folder / "tiny.toml"


def sets(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


def events(run, kind=None):
    found = [json.loads(line, parse_constant=_refuse) for line in Path(run, "events.jsonl").read_text().splitlines()]
    return [event for event in found if kind in (None, event["event"])]


def column(run, key, kind="step"):
    return [event[key] for event in events(run, kind)]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def command(*arguments):
    return [sys.executable, "-m", "fpharness", *map(str, arguments)]


@contextmanager
def started(*arguments, **options):
    """The command line as a real process, which is gone when the block ends."""
    process = subprocess.Popen(
        command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_update(process, run, update):
    log, deadline = Path(run, "events.jsonl"), time.monotonic() + 180
    while not (log.exists() and log.read_bytes().count(b'"event": "step"') >= update):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def interrupt_at(monkeypatch, attempt):
    """Make the next run of this process die, without saving, just before that attempt."""
    from fpharness.translation.training.trainer import Trainer

    real = Trainer.attempt

    def dying(trainer):
        if trainer.progress.attempt + 1 == attempt:
            monkeypatch.setattr(Trainer, "attempt", real)
            raise KeyboardInterrupt
        return real(trainer)

    monkeypatch.setattr(Trainer, "attempt", dying)
