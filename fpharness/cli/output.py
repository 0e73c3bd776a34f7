"""Printing: results go to standard output, and progress and errors to standard error. Rich's markup is turned off."""

import io
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fpharness.cli.help import COMMAND_GROUPS
from fpharness.json_record import JsonRecord
from fpharness.run.files.summary import Scores, metric_name

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COMMAND_NAMES = "|".join(name for group in COMMAND_GROUPS.values() for name in group)
_SUGGESTED_COMMAND = re.compile(rf"\bfpharness(?= ({_COMMAND_NAMES})\b)")


class _IgnoringErrors(io.FileIO):
    """A file that ignores write errors, so that a run can still save its checkpoint after the terminal closes."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def prepare_streams() -> None:
    settings: Any = {"encoding": "utf-8", "errors": "backslashreplace"}
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(**settings)  # type: ignore[union-attr]
    if os.name == "posix":  # a Windows console cannot be opened as a plain file
        raw = _IgnoringErrors(sys.stderr.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(io.BufferedWriter(raw), line_buffering=True, **settings)


def escape_controls(text: str) -> str:
    """Escape control characters, so that corpus text and file names cannot send commands to the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def write(target: Console, message: str, style: str = "") -> None:
    # scripts/run sets FPHARNESS_COMMAND to its own path, so that the commands we suggest can be pasted as they are.
    program = os.environ.get("FPHARNESS_COMMAND", "fpharness")
    target.print(Text(_SUGGESTED_COMMAND.sub(lambda _: program, escape_controls(message)), style), soft_wrap=True)


def say(message: str = "", style: str = "") -> None:
    write(console(), message, style)


def say_paragraph(text: str, indent: str = "") -> None:
    """Print text, word-wrapped if standard output is a terminal."""
    width = min(console().width, 100) if console().is_terminal else sys.maxsize
    say(textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False))


def complain(message: str) -> None:
    write(console(stderr=True), message)


def warn(message: str) -> None:
    write(console(stderr=True), f"Warning: {message}", "bold yellow")


def say_json(record: JsonRecord) -> None:
    sys.stdout.write(record.to_json() + "\n")


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """Print a table whose first row is the header. In a file or a pipe, it has no border and is never wrapped."""
    target = console()
    if not target.is_terminal:
        target.width = 1000
    table = Table(
        box=box.SIMPLE_HEAD if target.is_terminal else None,
        show_edge=False,
        pad_edge=False,
        collapse_padding=target.is_terminal,
    )
    for index, title in enumerate(rows[0]):
        table.add_column(Text(escape_controls(title)), justify="right" if index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*(Text(escape_controls(cell)) for cell in row))
    target.print(table)


def say_columns(rows: list[list[str]]) -> None:
    """Print a table with a column for each arm. If it is wider than the terminal, split it into several."""
    first, *widths = (max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    at_once = max(1, (console().width - first) // max(widths)) if console().is_terminal else len(widths)
    for start in range(1, len(rows[0]), at_once):
        say_table([[row[0], *row[start : start + at_once]] for row in rows])
        say()


def say_scores(scores: Scores, first: str = "bleu") -> None:
    from fpharness.translation.search.scoring import LABELS, direction_name

    names = sorted(scores.signatures, key=lambda name: name != first)
    for name in names:
        say(f"{LABELS[name]}: {scores.of(name):.2f}", "bold")
        say(f"  {scores.signatures[name]}", "dim")
    if scores.directions:
        rows = (
            [direction_name(tag), f"{own.sentences:,}", *(f"{own.of(name):.2f}" for name in names)]
            for tag, own in scores.directions.items()
        )
        say_table([["Direction", "Sentences", *map(metric_name, names)], *rows])


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"
