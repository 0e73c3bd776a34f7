"""Printing. Results go to standard output and the rest to standard error, and no text is ever taken for markup."""

import io
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from fpharness.run.files.summary import Scores

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COMMAND = re.compile(
    r"\bfpharness(?= (train|translate|score|evaluate|export|check|compare|advise|report|replay|recipes|reproduce)\b)"
)


class _Expendable(io.FileIO):
    """Drops what it cannot write. A run must not die of its progress lines, before it saves, when a terminal closes."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def prepare_streams() -> None:
    text: Any = {"encoding": "utf-8", "errors": "backslashreplace"}
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(**text)  # type: ignore[union-attr]
    if os.name == "posix":  # a Windows console is no plain file
        raw = _Expendable(sys.stderr.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(io.BufferedWriter(raw), line_buffering=True, **text)


def inert(text: str) -> str:
    """Corpus text and file names cannot steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def write(target: Console, message: str, style: str = "") -> None:
    # scripts/run names itself, so that a suggested command works as it stands.
    message = _COMMAND.sub(lambda _: os.environ.get("FPHARNESS_COMMAND", "fpharness"), inert(message))
    target.print(Text(message, style), soft_wrap=True)


def say(message: str = "", style: str = "") -> None:
    write(console(), message, style)


def say_paragraph(text: str, indent: str = "") -> None:
    """Prose, wrapped between words on a terminal."""
    width = min(console().width, 100) if console().is_terminal else sys.maxsize
    say(textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False))


def complain(message: str) -> None:
    write(console(stderr=True), message)


def warn(message: str) -> None:
    write(console(stderr=True), f"Warning: {message}", "bold yellow")


def say_json(value: Any) -> None:
    from fpharness.json_record import JsonRecord
    from fpharness.storage import to_json

    sys.stdout.write((value.to_json() if isinstance(value, JsonRecord) else to_json(value, indent=2)) + "\n")


def say_table(rows: Sequence[Sequence[str]], justify: Any = "right") -> None:
    """The first row is the header. Off a terminal there are no rules, and nothing is wrapped."""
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
        table.add_column(Text(inert(title)), justify=justify if index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*(Text(inert(cell)) for cell in row))
    target.print(table)


def say_scores(scores: "Scores", first: str = "bleu") -> None:
    from fpharness.translation.search.scoring import LABELS

    for name, signature in sorted(scores.signatures.items(), key=lambda item: item[0] != first):
        say(f"{LABELS[name]}: {scores.of(name):.2f}", "bold")
        say(f"  {signature}", "dim")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"
