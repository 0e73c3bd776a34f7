"""Parquet, as Hugging Face serves a data set, and Arrow, as it saves one."""

from collections.abc import Iterator
from io import BufferedReader

from fpharness.data.files import PARQUET
from fpharness.data.parsers.extras import require
from fpharness.data.parsers.json_records import fields_of
from fpharness.data.tables import Keyed
from fpharness.data.text import BLOCK_BYTES
from fpharness.errors import InputError

_ROWS_AT_ONCE = 1000


def arrow_records(name: str, stream: BufferedReader) -> Iterator[Keyed]:
    require("pyarrow", name)
    import pyarrow
    import pyarrow.parquet

    try:
        if not stream.peek().startswith(PARQUET):
            batches = pyarrow.ipc.open_stream(stream)
        elif stream.seekable():
            # Without a buffer size, a whole row group is read at once, and that is often the whole file.
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        else:
            raise InputError(f"{name} is Parquet, which cannot be read from a pipe. Name the file itself.")
        yield from enumerate((fields_of(row) for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise OSError(str(error).rstrip(".")) from None
