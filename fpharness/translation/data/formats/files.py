"""Open a file that may be compressed, or a member of an archive, as a stream. Nothing is unpacked to disk."""

import io
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from xopen import xopen

from fpharness.errors import InputError, abridge
from fpharness.translation.data.text import BLOCK_BYTES, read_lines

MEMBER = "::"  # as in corpus.zip::folder/train.tsv
ZIP, PARQUET, ARROW = b"PK\x03\x04", b"PAR1", b"\xff\xff\xff\xff"
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # a zstd frame that xopen does not recognize
_NOT_TEXT = {
    PARQUET: "is a Parquet file. Convert it to text",
    ZIP: "is a workbook or an archive. Save a workbook as text, and unpack an inner archive",
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Office document. Save it as xlsx or CSV",
    b"%PDF-": "is a PDF. Convert it to text",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`",
}


class _AnonymousStream(io.RawIOBase):
    """Hides a stream's file name, so that xopen detects compression from the bytes. Any error becomes an OSError."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._stream, method)(*arguments)
        except MemoryError:
            raise
        except Exception as error:  # each decompressor has its own exception class
            raise OSError(str(error)) from error

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._call("seekable")

    def readinto(self, buffer: Any) -> int:
        return self._call("readinto1", buffer)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._call("seek", offset, whence)


def _decompressed(source: Any, stack: ExitStack) -> io.BufferedReader:
    stream: io.BufferedReader = io.BufferedReader(_AnonymousStream(stack.enter_context(source)), BLOCK_BYTES)
    if re.match(rb"BZh(?!\d(1AY&SY|\x17))", stream.peek()):  # text that starts with "BZh", which xopen takes for bzip2
        return stream
    unpacked = xopen(stream, "rb", threads=0, format="zst" if _SKIPPABLE_FRAME.match(stream.peek()) else None)
    return io.BufferedReader(_AnonymousStream(stack.enter_context(unpacked)), BLOCK_BYTES)


def split_member(name: str) -> tuple[str, str]:
    """Split ``corpus.zip::train.tsv`` into the path and the member. The member is empty for an ordinary file."""
    path, _, member = (name, "", "") if Path(name).exists() else name.partition(MEMBER)
    return path, member


def uncompressed_name(name: str) -> str:
    return re.sub(r"(?i)\.(gz|bz2|xz|zstd?)$", "", name)


def suffix_of(name: str) -> str:
    return uncompressed_name(name).rpartition(".")[2].lower()


@contextmanager
def explaining_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"There is no file {name}. Check its path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name a file in it.") from None
    except PermissionError:
        raise InputError(f"There is no permission to read {name}.") from None
    except (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError) as error:
        raise InputError(f"Cannot read {name}: {error}. It may be damaged or cut short; fetch it again.") from None


def _members(stream: Any, name: str, stack: ExitStack) -> Iterator[tuple[str, Callable[[], Any]]] | None:
    """Return the name of each file in an archive with a function that opens it, or None if this is not an archive."""
    head = stream.peek()
    if head.startswith((ZIP, b"PK\x05\x06")):
        zipped = stack.enter_context(zipfile.ZipFile(stream))
        if "xl/workbook.xml" in zipped.namelist():
            stream.seek(0)
            return None
        if "[Content_Types].xml" in zipped.namelist() or "META-INF/manifest.xml" in zipped.namelist():
            raise InputError(f"{name} is an office document, but not an xlsx workbook. Save it as CSV or xlsx.")
        if any(info.flag_bits & 1 or info.compress_type not in (0, 8, 12, 14) for info in zipped.infolist()):
            raise InputError(f"{name} is encrypted, or packed in an unusual way. Unpack it first.")
        return ((i.filename, lambda i=i: zipped.open(i)) for i in zipped.infolist() if not i.is_dir())
    if head[257:263] in (b"ustar\0", b"ustar "):
        tarred = stack.enter_context(tarfile.open(fileobj=stream, mode="r:"))  # noqa: SIM115
        return ((i.name.removeprefix("./"), lambda i=i: tarred.extractfile(i)) for i in tarred if i.isfile())
    return None


def members_of(name: str) -> list[str] | None:
    """Return the names of the files in an archive, or None if ``name`` is an ordinary file or names one member."""
    path, member = split_member(name)
    if member or not Path(path).is_file():  # a pipe can be read only once
        return None
    with explaining_read_errors(name), ExitStack() as stack:
        members = _members(_decompressed(Path(path).open("rb"), stack), path, stack)  # noqa: SIM115
        if members is None:
            return None
        if names := [found for found, _ in members if not PurePosixPath(found).name.startswith(".")]:
            return names
    raise InputError(f"The archive {path} is empty.")


def choose_member(name: str) -> str:
    """If ``name`` is an archive, return the name of its only member. Otherwise, return ``name``."""
    members = members_of(name)
    if members is None:
        return name
    first = split_member(name)[0] + MEMBER + members[0]
    if len(members) > 1:
        raise InputError(f"The archive {name} holds {abridge(members, 8)}. Name one, as in {first}")
    return first


@contextmanager
def open_bytes(name: str) -> Iterator[io.BufferedReader]:
    """Open a file or a named archive member. For ``book.xlsx::Sheet2``, open the whole workbook."""
    path, member = split_member(name)
    with explaining_read_errors(name), ExitStack() as stack:
        stream = _decompressed(Path(path).open("rb"), stack)  # noqa: SIM115
        members = _members(stream, path, stack) if member else None
        if members is not None:
            others = []
            for found, opener in members:
                if found == member.removeprefix("./"):
                    stream = _decompressed(opener(), stack)
                    break
                others.append(found)
            else:
                raise InputError(f"The archive {path} has no member {member}. It holds {abridge(others, 8)}.")
        elif member and not stream.peek().startswith(ZIP):
            raise InputError(f"{path} is not a zip or tar archive, so it has no member {member}.")
        yield stream


def require_text(stream: io.BufferedReader, name: str) -> None:
    for magic, explanation in _NOT_TEXT.items():
        if stream.peek().startswith(magic):
            raise InputError(f"{name} {explanation}.")


def lines_of(name: str, encoding: str | None = None) -> Iterator[str]:
    with open_bytes(name) as stream:
        require_text(stream, name)
        yield from read_lines(stream, name, encoding)
