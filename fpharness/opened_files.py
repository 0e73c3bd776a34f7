"""Noting which of the user's own files this process opens for reading, through Python's audit hook.

It sees whatever goes through ``open``, which includes imports, ``torch.load`` and NumPy. It does not see a library that
opens files in C or Rust, such as safetensors or HDF5. Only a file's path, size and time are kept, and only in memory.
While a run is open, its child processes, such as a DataLoader's workers, add theirs to a temporary file.
"""

import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

Stamp = tuple[int, float]  # a file's size, and when it was last modified

_MOST_FILES, _MOST_IN_A_FOLDER = 5000, 100  # a dataset may have millions
_NOT_READING = os.O_WRONLY | os.O_TRUNC | os.O_APPEND
_NOT_OWN = ("/proc/", "/sys/", "/dev/", "/etc/", *(f"{Path(file).parent}{os.sep}" for file in (os.__file__, __file__)))
_LIBRARIES = ("site-packages", "dist-packages", "torchinductor_")
_CHILDRENS_NOTES = "FPHARNESS_OPENED_FILES"  # names their file, whose suffix is the id of the run's process

_opened: dict[Path, Stamp] = {}
_by_folder: Counter[Path] = Counter()
since = time.time()  # when the watch began, or last began afresh


def stamp_of(path: Path) -> Stamp | None:
    with suppress(OSError, ValueError):
        if path.is_file():
            return (status := path.stat()).st_size, status.st_mtime
    return None


def note(name: str) -> None:
    """Remember a file, unless it belongs to the system, to a library, or to a hidden folder such as a cache."""
    if len(_opened) >= _MOST_FILES or name.startswith(_NOT_OWN) or any(word in name for word in _LIBRARIES):
        return
    with suppress(OSError, ValueError):
        path = Path(os.path.normpath(Path(source_from_cache(name) if name.endswith(".pyc") else name).absolute()))
        if path in _opened or _by_folder[path.parent] >= _MOST_IN_A_FOLDER:
            return
        hidden = any(folder.name.startswith(".") and not Path.cwd().is_relative_to(folder) for folder in path.parents)
        if not hidden and (stamp := stamp_of(path)):
            _opened[path] = stamp
            _by_folder[path.parent] += 1
            if (notes := os.environ.get(_CHILDRENS_NOTES)) and not notes.endswith(f".{os.getpid()}"):
                with Path(notes).open("ab") as file:
                    file.write(os.fsencode(path) + b"\0")


@contextmanager
def hearing_children() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix=".fpharness-") as folder:
        (notes := Path(folder, f"files.{os.getpid()}")).touch()
        os.environ[_CHILDRENS_NOTES] = str(notes)
        try:
            yield
        finally:
            os.environ.pop(_CHILDRENS_NOTES, None)


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(args[0], str | bytes | os.PathLike) and not args[2] & _NOT_READING:
        note(os.fsdecode(args[0]))


def start_watching() -> None:
    sys.addaudithook(_hear)


def note_modules() -> None:
    """Remember the modules that have been imported, since some came before the hook."""
    for module in list(sys.modules.values()):
        with suppress(AttributeError, TypeError):  # a lazy module would load itself if it were asked in the usual way
            if Path(file := object.__getattribute__(module, "__dict__").get("__file__")).is_absolute():
                note(file)


def opened() -> dict[Path, Stamp]:
    """Return each file that was read since ``forget``, with its stamp at that time."""
    if (notes := os.environ.get(_CHILDRENS_NOTES, "")).endswith(f".{os.getpid()}"):
        for name in dict.fromkeys(Path(notes).read_bytes().split(b"\0")[:-1]):
            note(os.fsdecode(name))
    return dict(_opened)


def forget() -> None:
    global since
    since = time.time()
    _opened.clear()
    _by_folder.clear()
