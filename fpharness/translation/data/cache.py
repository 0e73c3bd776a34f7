"""Entries of the cache that are built once, and built again if they are damaged."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from fpharness.observer import Observer
from fpharness.storage import atomically, cache_folder, remove, sha256_of, write_file


def _checksums(path: Path) -> bytes:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return "".join(f"{sha256_of(file)}  {file.name}\n" for file in files).encode()


def cached(kind: str, key: str, build: Callable[[Path], object], observer: Observer) -> Path:
    """The file or flat folder that ``build`` makes at the path given to it."""
    path = cache_folder(kind) / key
    record = path.with_name(f"{key}.sha256")
    with FileLock(cache_folder("locks") / key):
        try:
            if record.read_bytes() == _checksums(path):
                return path
        except OSError:
            pass
        if record.exists():
            observer.note(f"{path} is damaged, so it is being built again.")
        remove(record)
        remove(path)
        with atomically(path) as draft:
            build(draft)
        write_file(record, _checksums(path))
    return path
