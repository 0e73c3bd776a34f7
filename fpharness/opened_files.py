"""Records which of the user's own files this process reads, so that a comparison can check that its runs agree.

Python's audit hook reports every call of ``open``, which covers imports, ``torch.load`` and NumPy. It misses libraries
that open files in C or Rust, such as safetensors or HDF5. Only a file's path, size and modification time are kept, and
only in memory. While a run is open, its child processes, such as a DataLoader's workers, append the paths that they
read to a temporary file.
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

_MAX_FILES, _MAX_PER_FOLDER = 5000, 100  # limits, because a dataset may have millions of files
_WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND
_STDLIB_AND_FPHARNESS = (f"{Path(file).parent}{os.sep}" for file in (os.__file__, __file__))
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", *_STDLIB_AND_FPHARNESS)
_LIBRARIES = ("site-packages", "dist-packages", "torchinductor_")
# This variable names the file in which child processes log their reads. The file's name ends with the parent's id.
_CHILD_LIST_VARIABLE = "FPHARNESS_OPENED_FILES"

_opened: dict[Path, Stamp] = {}
_by_folder: Counter[Path] = Counter()
since = time.time()  # when recording started, or when forget() last restarted it


def stamp_of(path: Path) -> Stamp | None:
    with suppress(OSError, ValueError):
        if path.is_file():
            return (status := path.stat()).st_size, status.st_mtime
    return None


def note(name: str) -> None:
    """Remember a file, unless it belongs to the system, to a library, or to a hidden folder such as a cache."""
    if len(_opened) >= _MAX_FILES or name.startswith(_SYSTEM_FOLDERS) or any(word in name for word in _LIBRARIES):
        return
    with suppress(OSError, ValueError):
        path = Path(os.path.normpath(Path(source_from_cache(name) if name.endswith(".pyc") else name).absolute()))
        if path in _opened or _by_folder[path.parent] >= _MAX_PER_FOLDER:
            return
        hidden = any(folder.name.startswith(".") and not Path.cwd().is_relative_to(folder) for folder in path.parents)
        if not hidden and (stamp := stamp_of(path)):
            _opened[path] = stamp
            _by_folder[path.parent] += 1
            if (child_list := os.environ.get(_CHILD_LIST_VARIABLE)) and not child_list.endswith(f".{os.getpid()}"):
                with Path(child_list).open("ab") as file:
                    file.write(os.fsencode(path) + b"\0")


@contextmanager
def hearing_children() -> Iterator[None]:
    """Also record the files that child processes read during the block."""
    with tempfile.TemporaryDirectory(prefix=".fpharness-") as folder:
        (child_list := Path(folder, f"files.{os.getpid()}")).touch()
        os.environ[_CHILD_LIST_VARIABLE] = str(child_list)
        try:
            yield
        finally:
            os.environ.pop(_CHILD_LIST_VARIABLE, None)


def _audit_hook(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(args[0], str | bytes | os.PathLike) and not args[2] & _WRITE_FLAGS:
        note(os.fsdecode(args[0]))


def start_watching() -> None:
    sys.addaudithook(_audit_hook)


def note_modules() -> None:
    """Record the files of all imported modules, since some were imported before the hook was installed."""
    for module in list(sys.modules.values()):
        with suppress(AttributeError, TypeError):  # a normal attribute lookup would make a lazy module load itself
            if Path(file := object.__getattribute__(module, "__dict__").get("__file__")).is_absolute():
                note(file)


def opened() -> dict[Path, Stamp]:
    """Return each file that was read since ``forget``, with the size and modification time that it had then."""
    if (child_list := os.environ.get(_CHILD_LIST_VARIABLE, "")).endswith(f".{os.getpid()}"):
        for name in dict.fromkeys(Path(child_list).read_bytes().split(b"\0")[:-1]):
            note(os.fsdecode(name))
    return dict(_opened)


def forget() -> None:
    global since
    since = time.time()
    _opened.clear()
    _by_folder.clear()
