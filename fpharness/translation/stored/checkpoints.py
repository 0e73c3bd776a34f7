"""Save and load checkpoints. Tensors are in safetensors and the rest is JSON, so loading one never runs code."""

import hashlib
import json
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fpharness.errors import InputError
from fpharness.machine.memory import is_out_of_memory
from fpharness.numerics.tensors import upcast
from fpharness.observer import Observer
from fpharness.run.files.events import Counts
from fpharness.run.files.folder import RunFolder
from fpharness.storage import PARTIAL, atomically, remove, sha256_of, write_json
from fpharness.translation.stored.tensor_file import TensorFile, save_tensors

Tensors = Mapping[str, Tensor]
FAILURE = "failure"
_DAMAGE = (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError, SafetensorError)


@dataclass
class Progress(Counts):
    """A run's counters. With the recipe and the tensors, they determine the rest of the run."""

    position: int = 0  # the number of batches consumed
    epochs_closed: int = 0  # epochs whose final validation and checkpoint are done
    retries: int = 0  # how often the batch at ``position`` has been retried
    validated: list[int] = field(default_factory=list)  # the attempts after which validation ran
    best: int | None = None  # the attempt with the best validation score
    best_score: float | None = None  # higher is better
    peak_memory_bytes: int = 0
    # For each update in train.keep_updates that has been reached, this has the number of the attempt that made it.
    kept: list[int] = field(default_factory=list)


_PROGRESS = TypeAdapter(Progress)  # validated on loading, because its numbers become folder names


@dataclass
class Snapshot:
    progress: Progress
    scalars: dict[str, Any]  # the wrapper's and the optimizer's state, apart from tensors
    tensors: dict[str, Tensors]  # by file name: "weights", "optimizer" and, after a divergence, "batch"


def layered(*parts: Any) -> Tensors:
    """Combine mappings of tensors, where earlier ones take priority. No tensor is read until it is looked up."""
    return ChainMap(*parts)


def weights_sha256(weights: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(upcast(weights[name]).cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def fitting(run: Path) -> Iterator[None]:
    """Report an error from loading an undamaged checkpoint as a mismatch between it and the run's recipe."""
    try:
        yield
    except InputError:  # it already has a better message
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The checkpoint in {run} does not fit its recipe. Copy the run folder again.") from error


class Checkpoints:
    """A run's checkpoints.

    With ``lazy``, loaded tensors stay on disk, so they must be used before their checkpoint is pruned.
    """

    def __init__(self, run: RunFolder, observer: Observer, lazy: bool = False) -> None:
        self._read = TensorFile if lazy else load_file
        self._run, self._folder, self._observer = run, run.checkpoints_path, observer
        self.failure = self._folder / FAILURE

    def path_of(self, attempt: int) -> Path:
        return self._folder / f"attempt-{attempt:08d}"

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("attempt-" + "[0-9]" * 8), reverse=True)

    def by_update(self) -> dict[int, Path]:
        """Return the checkpoints' folders. They are not checked for damage until they are loaded."""
        found = {}
        for path in reversed(self._newest_first()):
            with suppress(OSError, *_DAMAGE):
                found[int(json.loads((path / "state.json").read_bytes())["progress"]["update"])] = path
        return found

    def save(self, snapshot: Snapshot, failure: bool = False) -> Path:
        path = self.failure if failure else self.path_of(snapshot.progress.attempt)
        self._folder.mkdir(exist_ok=True)
        remove(path)
        with atomically(path) as draft:
            draft.mkdir()
            hashes = {}
            for name, tensors in snapshot.tensors.items():
                save_tensors(tensors, file := draft / f"{name}.safetensors")
                file.chmod(self._run.info_path.stat().st_mode)  # safetensors ignores the umask
                hashes[name] = sha256_of(file)
            state = {"progress": asdict(snapshot.progress), "scalars": snapshot.scalars, "sha256": hashes}
            write_json(draft / "state.json", state)
        return path

    def prune(self, progress: Progress, keep: int, average: int) -> None:
        """Remove old checkpoints.

        Keep the newest ``keep`` checkpoints, the best one, those that ``train.keep_updates`` asks for, and those of the
        last ``average`` validations.
        """
        needed = {
            self.path_of(attempt) for attempt in (progress.best or 0, *progress.kept, *progress.validated[-average:])
        }
        for path in self._newest_first()[keep:]:
            if path not in needed:
                remove(path)

    def load(self, path: Path, only: str | None = None) -> Snapshot | None:
        """Load a checkpoint, or ``only`` one of its files. If it is damaged, tell the user and return None."""
        try:
            state = json.loads((path / "state.json").read_bytes())
            files = {name: path / f"{name}.safetensors" for name in ("weights", "optimizer") if only in (None, name)}
            if all(sha256_of(file) == state["sha256"][name] for name, file in files.items()):
                tensors: dict[str, Tensors] = {name: self._read(file) for name, file in files.items()}
                return Snapshot(_PROGRESS.validate_python(state["progress"]), state["scalars"], tensors)
        except _DAMAGE as error:
            if is_out_of_memory(error):
                raise
        self._observer.note(f"The checkpoint {path} is damaged or incomplete, so it is ignored.")
        return None

    def good(self, only: str | None = None, before: float = float("inf")) -> Iterator[Snapshot]:
        """Yield the undamaged checkpoints from before the attempt ``before``, newest first."""
        for path in self._newest_first():
            if path.name < self.path_of(int(min(before, 10**8 - 1))).name and (snapshot := self.load(path, only)):
                yield snapshot

    def clear_after(self, attempt: int) -> None:
        """Prepare to resume from ``attempt``. Any later checkpoint is damaged, and is renamed rather than deleted."""
        for path in (self.failure, *self._folder.glob(f".*{PARTIAL}")):
            remove(path)
        for path in self._newest_first():
            if path.name > self.path_of(attempt).name:
                remove(aside := path.with_name(f"damaged-{path.name}"))
                path.rename(aside)
