"""Atomic file writes, and the per-user cache folder.

After a crash, a file that was written atomically has either its old or its new content.
"""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from fpharness.errors import InputError

PARTIAL = ".partial"


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file or folder if it exists. For a symbolic link, remove only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def commit(draft: Path, path: Path) -> None:
    """Sync a file or a flat folder to disk, and rename it to ``path``."""
    for written in (*(draft.iterdir() if draft.is_dir() else ()), draft):
        _sync(written)
    draft.replace(path)
    _sync(path.parent)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a flat folder, which replaces ``path`` if the block ends without error."""
    remove(draft := draft_of(path))
    try:
        yield draft
        commit(draft, path)
    finally:
        remove(draft)


def compression_of(path: Path) -> str | None:
    """Return xopen's name for the compression that the file's suffix stands for, if any."""
    return {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst", ".zstd": "zst"}.get(path.suffix.lower())


def write_file(path: Path, content: str | bytes) -> None:
    with atomically(path) as draft:
        draft.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def _json_safe(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    return _json_safe(vars(value)) if is_dataclass(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, with null in place of infinity and NaN."""
    try:  # the fast path matters, because the log is written at every update and rarely needs converting
        return json.dumps(value, indent=indent, allow_nan=False)
    except (ValueError, TypeError):
        return json.dumps(_json_safe(value), indent=indent, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_file(path, to_json(value, indent=2) + "\n")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder(name: str) -> Path:
    import pooch  # imported here because it is slow to import, and most commands need no cache

    folder = Path(os.environ.get("FPHARNESS_CACHE") or pooch.os_cache("fpharness")).expanduser() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(
            f"Cannot make the cache {folder}: {error.strerror}. Set FPHARNESS_CACHE to a folder."
        ) from error
    return folder
