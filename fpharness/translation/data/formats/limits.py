"""Limits that stop a damaged or hostile file from using all time and memory. The values are those of libxml2."""

from collections.abc import Callable, Iterable, Iterator

from fpharness.errors import InputError

MAX_DEPTH = 256
MAX_RECORD_SIZE = 10_000_000  # bytes, or characters where the text is already decoded


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: values may be nested at most {MAX_DEPTH} deep. Check that this file holds a corpus.")


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: a value or a record may hold at most {MAX_RECORD_SIZE:,} bytes. "
        "Check that this file is whole, and save it with a record for each sentence."
    )


class Meter:
    """Counts the bytes that a parser consumes for one record, and raises an error at the limit."""

    def __init__(self, where: str, limit: int = MAX_RECORD_SIZE) -> None:
        self.restart(where, limit)

    def restart(self, where: str, limit: int = MAX_RECORD_SIZE) -> None:
        self._where = where
        self._left = limit

    def add(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise too_large(self._where)


def metered(name: str, lines: Iterable[str], begins_record: Callable[[str], object]) -> Iterator[str]:
    """Yield the lines of a format whose records span several lines, and raise an error if a record is too large."""
    meter = Meter(name)
    for number, line in enumerate(lines, 1):
        if begins_record(line):
            meter.restart(f"{name}, line {number}")
        meter.add(len(line) + 1)
        yield line
