"""Reads and writes the text of ``translate`` and ``score`` in chunks of lines, so that memory use stays bounded."""

import io
import os
import queue
import sys
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice, product
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar

from xopen import xopen

from fpharness.cli.display import Display
from fpharness.cli.options import check_output
from fpharness.cli.output import escape_controls
from fpharness.cli.output_file import OutputFile
from fpharness.errors import InputError
from fpharness.observer import SILENT, Observer
from fpharness.storage import compression_of

if TYPE_CHECKING:
    from fpharness.translation.data.settings import DataSettings

Line = TypeVar("Line")
_LINES_AT_ONCE = 10_000
# Lines are sorted by length within a chunk, so a larger chunk needs less padding. But an interrupt loses more work.
# At the default batch size, a WMT test set is one chunk, and so gets the same batches as in `evaluate`.
_BATCHES_AT_ONCE, _FEWEST_LINES = 32, 256


class Input(NamedTuple):
    chunks: Iterator[list[Any]]
    total: int | None  # the number of lines, unless the input is a pipe
    typed: bool = False  # whether a user is typing it at a terminal


class Work(NamedTuple):
    convert: Callable[[list[Any], Observer, int], Iterable[str]]  # takes a chunk, and the number of its first line
    settings: Callable[[], str]  # describes everything besides the input that the output depends on
    batch_size: int


def file_chunks(lines: Iterator[Line], size: int = _LINES_AT_ONCE) -> Iterator[list[Line]]:
    """Yield full chunks, however long their lines take to arrive."""
    return iter(lambda: list(islice(lines, size)), [])


def stream_chunks(lines: Iterator[str]) -> Iterator[list[str]]:
    """Yield whatever lines have arrived, so that a line typed at a terminal or sent down a pipe is answered at once.

    A background thread does the reading, because there is no portable way to ask whether a read would block.
    """
    arrived: queue.Queue[str | Exception | None] = queue.Queue(_LINES_AT_ONCE)  # None marks the end

    def read() -> None:
        try:
            for line in lines:
                arrived.put(line)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    def chunks() -> Iterator[list[str]]:
        while True:
            items = [arrived.get()]
            with suppress(queue.Empty):
                while len(items) < _LINES_AT_ONCE:
                    items.append(arrived.get_nowait())
            if isinstance(items[-1], Exception):
                raise items[-1]
            if chunk := [item for item in items if isinstance(item, str)]:
                yield chunk
            if items[-1] is None:
                return

    threading.Thread(target=read, name="input", daemon=True).start()
    return chunks()


def _is_pipe(name: str) -> bool:
    return Path(name).is_fifo() or Path(name).is_char_device()


def open_lines(source: str | None, encoding: str | None) -> Input:
    """Open the file ``source``, or standard input. Counting the lines also finds any decoding error up front."""
    from fpharness.translation.data.formats.files import choose_member, lines_of
    from fpharness.translation.data.text import read_lines

    if source is not None and source != "-":
        name = choose_member(source)
        if _is_pipe(name):
            return Input(stream_chunks(lines_of(name, encoding)), None)
        return Input(file_chunks(lines_of(name, encoding)), sum(1 for _ in lines_of(name, encoding)))
    if sys.stdin is None:
        raise InputError("Standard input is closed. Name a file with --input.")
    stream: Any = sys.stdin.buffer
    if not stream.seekable():
        # Open a separate reader, because Python aborts at exit if a thread is blocked on sys.stdin.
        stream = io.BufferedReader(io.FileIO(stream.fileno(), closefd=False))
        return Input(stream_chunks(read_lines(stream, "Standard input", encoding)), None, stream.isatty())
    start, total = stream.tell(), sum(1 for _ in read_lines(stream, "Standard input", encoding))
    stream.seek(start)
    return Input(file_chunks(read_lines(stream, "Standard input", encoding)), total)


def open_pairs(source: str, target: str, settings: "DataSettings", observer: Observer) -> Input:
    from fpharness.translation.data.formats.readers import read_aligned

    def pairs(observer: Observer) -> Iterator[tuple[str, str]]:
        rows = read_aligned(source, target, settings, observer.note, keep_blank_end=True)
        return ((row.source, row.target) for row in rows)

    total = None if _is_pipe(source) or _is_pipe(target) else sum(1 for _ in pairs(SILENT))
    return Input(file_chunks(pairs(observer)), total)


def _is_same_file(file: Path, name: str | None) -> bool:
    """Return True if the input ``name``, which may be standard input or a member of an archive, is in ``file``."""
    from fpharness.translation.data.formats.files import split_member

    with suppress(OSError, AttributeError):  # sys.stdin is None if it is closed
        source = os.fstat(sys.stdin.fileno()) if name in (None, "-") else Path(split_member(str(name))[0]).stat()
        return os.path.samestat(file.stat(), source)
    return False


def _is_stream(path: Path) -> bool:
    """Return True for a pipe, a device, or a name such as /dev/stdout, which may lead to an open file."""
    if path.exists() and not path.is_file():
        return True
    if Path(os.path.realpath(path.parent)) in (Path("/dev/fd"), Path(f"/proc/{os.getpid()}/fd")):
        return True
    return path.is_symlink() and path.exists() and _is_stream(path.parent / path.readlink())


@contextmanager
def open_output(output: Path | None, *inputs: str | None) -> Iterator[OutputFile | IO[str]]:
    """Open ``output``, or standard output. A regular file only appears once it is complete."""
    from fpharness.translation.data.formats.files import suffix_of

    if output is None or str(output) == "-":
        yield sys.stdout
        return
    check_output(output)
    file = None if _is_stream(output) else OutputFile(output)
    for name, path in product(inputs, file.files_at_risk() if file else [output]):
        if path.is_file() and _is_same_file(path, name):
            raise InputError(f"--output would overwrite the input, {name or path}. Name another file.")
    if suffix_of(output.name) in ("zip", "tar", "tgz"):
        raise InputError(f"{output} names an archive, but --output is one text file. To compress it, end it in .gz.")
    if file is None:
        with xopen(output, "at", threads=0, newline="\n", format=compression_of(output)) as stream:
            yield stream
    else:
        with file.writing():
            yield file


class _WholeInput(Observer):
    """Turns each chunk's reports into reports on the whole input.

    It rescales the progress, and merges the notes about lines that have the same problem.
    """

    def __init__(self, display: Display, total: int | None) -> None:
        self._display, self._total = display, total
        self._notes: dict[str, tuple[array[int], dict[str, None]]] = {}  # each problem's lines and examples
        self.chunk = range(0)  # the indices of the current chunk's lines

    def progress(self, task: str, done: float, total: float | None) -> None:
        self._display.progress(task, self.chunk.start + len(self.chunk) * done / (total or 1), self._total)

    def note_lines(self, lines: Sequence[int], problem: str, examples: Sequence[str] = ()) -> None:
        all_lines, all_examples = self._notes.setdefault(problem, (array("Q"), {}))
        all_lines.extend(lines)
        all_examples |= dict.fromkeys(examples)

    def show_notes(self) -> None:
        for problem, (lines, examples) in self._notes.items():
            self._display.note_lines(lines, problem, [*examples])
        self._notes.clear()


def convert_all(source: Input, work: Work, output: OutputFile | IO[str], display: Display) -> None:
    """Convert the input and write the output. Skip the lines that an earlier command has already finished."""
    chunks, done = source.chunks, 0
    lines: Iterator[Any] = chain.from_iterable(chunks)
    if isinstance(output, OutputFile):
        lines, done = output.resume(work.settings(), lines, display), output.done
    if isinstance(output, OutputFile) or source.total is not None:
        # A line's rounding errors depend on the rest of its batch. So use chunks of a fixed size, which keeps the
        # batches the same after a resume, and independent of how fast a pipe delivers its lines.
        chunks = file_chunks(lines, min(max(_BATCHES_AT_ONCE * work.batch_size, _FEWEST_LINES), _LINES_AT_ONCE))
    observer = _WholeInput(display, source.total)
    try:
        for chunk in chunks:
            observer.chunk = range(done, done + len(chunk))
            text, done = "".join(line + "\n" for line in work.convert(chunk, observer, done + 1)), done + len(chunk)
            if source.typed:
                observer.show_notes()
            if isinstance(output, OutputFile):
                output.add(chunk, text)
            else:
                display.hide_bars()  # the text may go to the same terminal
                output.write(escape_controls(text) if output.isatty() else text)
                output.flush()
    finally:
        observer.show_notes()
