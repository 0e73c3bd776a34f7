"""Parquet, as Hugging Face serves a data set, and Arrow, as it saves one."""

from collections.abc import Iterator
from io import BufferedReader
from typing import Any

from fpharness.data.files import PARQUET
from fpharness.data.parsers.extras import require
from fpharness.data.parsers.json_records import fields_of
from fpharness.data.tables import Keyed
from fpharness.data.text import BLOCK_BYTES
from fpharness.errors import InputError

_ROWS_AT_ONCE = 1000


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    """Python's types cannot hold every time that Arrow's can, and none is a sentence, so times are left unread."""
    columns = [[0] * len(c) if str(c.type).startswith("time") else c.to_pylist() for c in batch.columns]
    return (dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True))


def arrow_records(name: str, stream: BufferedReader) -> Iterator[Keyed]:
    require("pyarrow", name)
    import pyarrow
    import pyarrow.parquet

    is_parquet = stream.peek().startswith(PARQUET)
    if is_parquet and not stream.seekable():
        raise InputError(f"{name} is Parquet, which cannot be read from a pipe. Name the file itself.")
    try:
        if is_parquet:
            # Without a buffer size, a whole row group is read at once, and that is often the whole file.
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        else:
            batches = pyarrow.ipc.open_stream(stream)
        yield from enumerate((fields_of(row) for batch in batches for row in _rows(batch)), 1)
    except (pyarrow.ArrowException, ValueError) as error:
        raise OSError(str(error).rstrip(".")) from None
