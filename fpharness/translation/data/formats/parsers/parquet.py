"""Parse Parquet and Arrow, the formats in which Hugging Face serves and saves datasets."""

import re
from collections.abc import Iterator
from io import BufferedReader
from typing import Any

from fpharness.errors import InputError
from fpharness.extras import require
from fpharness.translation.data.formats.files import PARQUET
from fpharness.translation.data.formats.limits import MAX_RECORD_SIZE, too_large
from fpharness.translation.data.formats.parsers.json_records import Records, fields_of
from fpharness.translation.data.formats.reading import Keyed, OpenFile
from fpharness.translation.data.text import BLOCK_BYTES

_ROWS_AT_ONCE = 1000
_TEXT_BYTES = 4096  # a generous allowance for the mean size of a text value


def _check_footer(name: str, footer: Any) -> None:
    """Refuse a column that is large enough to hold a huge value, before pyarrow decompresses it into memory."""
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for index in range(group.num_columns):
            column = group.column(index)
            mean = _TEXT_BYTES if footer.schema.column(index).logical_type.type == "STRING" else MAX_RECORD_SIZE
            if column.total_uncompressed_size > 5 * MAX_RECORD_SIZE + mean * column.num_values:
                raise too_large(f"{name}, column {column.path_in_schema}")


def _size(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def _rows(name: str, batch: Any) -> Iterator[dict[str, Any]]:
    """Return a batch's rows. Time columns become zeros, because Python's types cannot hold every Arrow time."""
    columns = [[0] * len(c) if str(c.type).startswith("time") else c.to_pylist() for c in batch.columns]
    if batch.nbytes > MAX_RECORD_SIZE and max(map(_size, zip(*columns, strict=True)), default=0) > MAX_RECORD_SIZE:
        raise too_large(name)
    return (dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True))


def arrow_records(file: OpenFile) -> Records:
    require(f"Reading {file.name}", "pyarrow")
    is_parquet = file.stream.peek().startswith(PARQUET)
    return Records("Parquet" if is_parquet else "Arrow", _records(file.name, file.stream, is_parquet))


def _records(name: str, stream: BufferedReader, is_parquet: bool) -> Iterator[Keyed]:
    import pyarrow
    import pyarrow.parquet

    if is_parquet and not stream.seekable():
        raise InputError(f"{name} is Parquet, which cannot be read from a pipe. Name the file itself.")
    try:
        if is_parquet:
            # Without a buffer size, a whole row group is read at once, and that is often the whole file.
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)
            _check_footer(name, file.metadata)
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        else:
            batches = pyarrow.ipc.open_stream(stream)
        yield from enumerate((fields_of(row) for batch in batches for row in _rows(name, batch)), 1)
    except InputError:
        raise
    except (pyarrow.ArrowException, ValueError, OSError) as error:
        if re.search("too deeply nested|recursion depth", str(error)):
            raise InputError(f"{name} is nested more deeply than pyarrow allows. Save it with flat columns.") from None
        raise OSError(str(error).rstrip(".")) from None
