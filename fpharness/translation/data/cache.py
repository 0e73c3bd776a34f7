"""Cache entries that are built once, checked against their SHA-256 on each use, and rebuilt if they are damaged."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from fpharness.observer import Observer
from fpharness.storage import atomically, cache_folder, remove, sha256_of, write_file


def _checksums(path: Path) -> bytes:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return "".join(f"{sha256_of(file)}  {file.name}\n" for file in files).encode()


def find_cached(kind: str, key: str) -> Path | None:
    """Return the entry's path, or None if it is missing or damaged."""
    path = cache_folder(kind) / key
    with suppress(OSError):
        if path.with_name(f"{key}.sha256").read_bytes() == _checksums(path):
            return path
    return None


def cached(kind: str, key: str, build: Callable[[Path], object], observer: Observer) -> Path:
    """Return the entry's path. If it is missing, first call ``build(path)``, which writes a file or a flat folder."""
    path = cache_folder(kind) / key
    record = path.with_name(f"{key}.sha256")
    with FileLock(cache_folder("locks") / key):
        if find_cached(kind, key):
            return path
        if record.exists():
            observer.note(f"{path} is damaged, so it is being built again.")
        remove(record)
        remove(path)
        with atomically(path) as draft:
            build(draft)
        write_file(record, _checksums(path))
    return path
