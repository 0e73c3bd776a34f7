"""Read tensors from disk on demand, so that a large model never has to be in memory all at once."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from shutil import copyfile, rmtree
from tempfile import TemporaryDirectory
from weakref import finalize

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fpharness.storage import cache_folder

_DAY = 24 * 3600


class TensorFile(Mapping[str, Tensor]):
    """A safetensors file as a mapping. Each tensor is a memory-mapped view, so copy any that you keep."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with safe_open(path, "pt") as file:
            self._names = dict.fromkeys(file.keys())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    if isinstance(tensors, TensorFile):
        copyfile(tensors.path, path)
        return
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def staged(tensors: Mapping[str, Tensor]) -> TensorFile:
    """Write the tensors to a temporary file, which is deleted when the returned object is garbage collected.

    The file is in the cache folder, because /tmp may be in RAM.
    """
    home = cache_folder("staging")
    for leftover in home.iterdir():  # remove what killed processes left behind
        with suppress(FileNotFoundError):
            if leftover.stat().st_mtime < time.time() - _DAY:
                rmtree(leftover, ignore_errors=True)
    folder = TemporaryDirectory(dir=home, ignore_cleanup_errors=True)  # after an error, it removes itself
    save_tensors(tensors, path := Path(folder.name, "weights.safetensors"))
    finalize(file := TensorFile(path), folder.cleanup)
    return file
