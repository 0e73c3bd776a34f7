"""Opening a file that may be compressed, or a member of an archive. Nothing is ever unpacked onto the disk."""

import bz2
import gzip
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from fpharness.data.text import SET_ENCODING, read_lines
from fpharness.errors import InputError, abridge

MEMBER = "::"  # as in corpus.zip::folder/train.tsv
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY|BZh\d\x17": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    b"PAR1": "a Parquet file",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def split_member(name: str) -> tuple[str, str]:
    """A name's file and its member, which may be empty."""
    path, _, member = (name, "", "") if Path(name).exists() else name.partition(MEMBER)
    return path, member


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"There is no file {name}. Check its path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name a file in it.") from None
    except PermissionError:
        raise InputError(f"There is no permission to read {name}.") from None
    except _DAMAGE as error:
        raise InputError(f"Cannot read {name}: {error}. It may be damaged or cut short; fetch it again.") from None


def _decompressed(stream: Any, stack: ExitStack) -> Any:
    for magic, opener in _COMPRESSIONS.items():
        if re.match(magic, stream.peek(16)):
            return stack.enter_context(opener(stream))
    return stream


def _members(stream: Any, name: str, stack: ExitStack) -> Iterator[tuple[str, Callable[[], Any]]] | None:
    """An archive's files and their openers, or None if this is no archive."""
    head = stream.peek(512)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        zipped = stack.enter_context(zipfile.ZipFile(stream))
        if "[Content_Types].xml" in zipped.namelist() or "META-INF/manifest.xml" in zipped.namelist():
            raise InputError(f"{name} is a spreadsheet or an office document. Save it as CSV or TSV.")
        if any(info.flag_bits & 1 or info.compress_type not in (0, 8, 12, 14) for info in zipped.infolist()):
            raise InputError(f"{name} is encrypted, or packed in an unusual way. Unpack it first.")
        return ((i.filename, lambda i=i: zipped.open(i)) for i in zipped.infolist() if not i.is_dir())
    if head[257:263] in (b"ustar\0", b"ustar "):
        tarred = stack.enter_context(tarfile.open(fileobj=stream, mode="r:"))  # noqa: SIM115
        return ((i.name.removeprefix("./"), lambda i=i: tarred.extractfile(i)) for i in tarred if i.isfile())
    return None


def _open(path: str, stack: ExitStack) -> Any:
    return _decompressed(stack.enter_context(Path(path).open("rb")), stack)


def choose_member(name: str, suits: Callable[[str], bool] | None = None) -> str:
    """``name`` itself or, for a whole archive, the name of its only member (of those that ``suits`` accepts)."""
    path, member = split_member(name)
    if member or not Path(path).is_file():  # a pipe can be read only once
        return name
    with _explaining(name), ExitStack() as stack:
        members = _members(_open(path, stack), path, stack)
        if members is None:
            return name
        names = [found for found, _ in members if not PurePosixPath(found).name.startswith(".")]
    fitting = [found for found in names if len(names) == 1 or suits is None or suits(path + MEMBER + found)]
    if len(fitting) == 1:
        return path + MEMBER + fitting[0]
    if not names:
        raise InputError(f"The archive {path} is empty.")
    remedy = f"Name one, as in {path}{MEMBER}{(fitting or names)[0]}"
    if suits and not fitting:
        remedy = f"None holds both sides. Name one for each, as in --train-src {path}{MEMBER}{names[0]}"
    raise InputError(f"The archive {path} holds {abridge(fitting or names, 8)}. {remedy}")


def lines_of(name: str, encoding: str | None = None, remedy: str = SET_ENCODING) -> Iterator[str]:
    """The lines of a file or of a named member."""
    path, member = split_member(name)
    with _explaining(name), ExitStack() as stack:
        stream = _open(path, stack)
        if member:
            members, others = _members(stream, path, stack), []
            if members is None:
                raise InputError(f"{path} is not a zip or tar archive, so it has no member {member}.")
            for found, opener in members:
                if found == member.removeprefix("./"):
                    stream = _decompressed(stack.enter_context(opener()), stack)
                    break
                others.append(found)
            else:
                raise InputError(f"The archive {path} has no member {member}. It holds {abridge(others, 8)}.")
        for magic, kind in _NOT_TEXT.items():
            if stream.peek(4).startswith(magic):
                raise InputError(f"{name} is {kind}. Convert it to text: TSV, CSV, JSON Lines or a sentence to a line.")
        with closing(read_lines(stream, name, encoding, remedy)) as lines:  # type: ignore[type-var]
            yield from lines
