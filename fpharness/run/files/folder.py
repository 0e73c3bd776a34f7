"""The run folder: the paths of its files, the checks on opening it, and its lock."""

import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout

from fpharness.errors import InputError
from fpharness.run.files import example_losses, format_costs
from fpharness.run.files.events import Event, read_events
from fpharness.run.files.evidence import Evidence
from fpharness.run.files.info import FORMAT_VERSION, RunInfo, RunOrigin, Versioned
from fpharness.run.files.summary import Summary
from fpharness.storage import remove, sha256_of, write_file

_COMPARISON_NAMES = re.compile(
    r"\.lock|recipe|arms|rescored|(plan|comparison|sharing)\.json|comparison\.md|report\.html|.+-seed[0-9]+\.log"
)


def fresh_path(label: str) -> Path:
    """Return an unused path under ``runs/``."""
    stem = f"{Path(label).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """Return each folder's name, prefixed with enough of its parents to make it unique.

    A folder that is given more than once also gets a number.
    """
    every = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100 (a link keeps its own name)
    names = []
    for index, parts in enumerate(every):
        depth = next(n for n in count(1) if all(other[-n:] != parts[-n:] for other in every if other != parts))
        repeats = every[:index].count(parts)
        names.append(Path(*parts[-depth:]).as_posix() + (f" ({repeats + 1})" if repeats else ""))
    return names


def is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def check_entry(path: Path, folder: Path) -> None:
    """Refuse a special file, or a link that leads out of ``folder``. The folder may come from someone else."""
    if path.is_symlink() and not is_inside(path, folder):
        raise InputError(
            f"{path} is a link that leads out of {folder}, and fpharness follows no such link. "
            "Remove it or, if you trust it, put a copy in its place: `cp -RL` does that for a whole folder."
        )
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a device, a pipe or a socket, and fpharness reads only files. Remove it.")


def places_of(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield (parent, name) for ``path`` and each ancestor. If ``path`` is a symlink, do so for its target too."""
    for spelling in (Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))):
        yield from ((entry.parent, entry.name.casefold()) for entry in (spelling, *spelling.parents))


def refuse_if_in_a_run(path: Path) -> None:
    """Refuse a path that a run uses for one of its own files, even if the run has not written that file yet."""
    for folder, name in places_of(path):
        if (run := RunFolder(folder)).info_path.exists() and name in run.own_names:
            raise InputError(
                f"Cannot write {path}: it clashes with the run's own {name} in {folder}. Choose another name."
            )


def refuse_if_in_a_comparison(path: Path) -> None:
    """Refuse to write over a file of a comparison, or into one of its own folders."""
    for folder, name in places_of(path):
        is_comparison = (folder / "plan.json").exists() and (
            (folder / "recipe").is_dir() or (folder / "sharing.json").exists()
        )
        if is_comparison and _COMPARISON_NAMES.fullmatch(name):
            raise InputError(
                f"Cannot write {path}: it clashes with the comparison's own {name} in {folder}. Choose another name."
            )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder against other writers. The system releases the lock if its holder dies, so it is never stale."""
    refuse_if_in_a_run(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / ".lock"
        if os.path.lexists(path) and (path.is_symlink() or not path.is_file() or path.stat().st_nlink > 1):
            remove(path)  # this is not our lock file, and locking it could truncate the file that it links to
        lock = FileLock(path, timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {folder}. Wait for it, or choose another --out.") from None
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        yield


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.info_path = path / "run.json"
        self.recipe_path = path / "recipe.toml"
        self.events_path = path / "events.jsonl"
        self.summary_path = path / "summary.json"
        self.tokenizer_path = path / "tokenizer.model"
        self.pretrained_path = path / "pretrained"  # a pretrained model's config and tokenizer
        self.before_training_path = path / "before-training.json"
        self.model_path = path / "model_class.py"
        self.checkpoints_path = path / "checkpoints"
        self.fingerprints_path = path / "train.fingerprints"
        # This is itself a run folder, which holds only the model that this run started from.
        self.initial_path = path / "initial-weights"
        self.tensorboard_path = path / "tensorboard"
        self.losses_path = path / "held-out-losses.json"  # the losses of a script's last validation
        self.evidence_path = path / "evidence.json"
        self.format_costs_path = path / format_costs.FILE
        self.own_files_path = path / "out"  # the {out} folder of a compared script, which we never read
        self._unfinished_mark = path / ".being-made"
        texts = [self.text_path(split, kind) for split in ("val", "test") for kind in ("src", "ref", "hyp")]
        self._first_files = (
            self.recipe_path,
            self.tokenizer_path,
            self.pretrained_path,
            self.before_training_path,
            self.model_path,
            self.fingerprints_path,
            self.initial_path,
            *texts,
        )
        self._later_files = (
            self.events_path,
            self.summary_path,
            self.checkpoints_path,
            self.losses_path,
            self.evidence_path,
            self.format_costs_path,
            path / example_losses.FOLDER,
        )
        self._own_paths = (self.info_path, *self._first_files, *self._later_files, self.tensorboard_path)

    @property
    def repeat_path(self) -> Path:
        """Return the folder in which a comparison repeats this run, to check that it is deterministic."""
        return Path(f"{self.path}.repeat")

    @property
    def own_names(self) -> set[str]:
        return {".lock", "reproduction.json", *(path.name for path in self._own_paths)}

    @classmethod
    def open(cls, path: Path | str) -> "RunFolder":
        """Open a run that ``fpharness train`` wrote. A script's run is refused."""
        if (run := cls.open_any(path)).info().script:
            raise InputError(
                f"{path} is the run of a script, and this needs a model that `fpharness train` made. "
                "Use `fpharness report` to read it. For advice on precision, call run.advise in the script."
            )
        return run

    @classmethod
    def open_any(cls, path: Path | str) -> "RunFolder":
        run = cls(Path(path))
        run.check_entries()
        if not run.info_path.is_file() and run._unfinished_mark.exists():
            raise InputError(
                f"The run in {path} was stopped while its folder was being made, before any training. "
                "Run the original command again, without --resume."
            )
        if not run.info_path.is_file():
            raise InputError(
                f"There is no run in {path}. Name one that `fpharness train` wrote, or one inside a comparison."
            )
        for file in filter(Path.exists, (run.info_path, run.summary_path)):
            # Only the version is read, since a newer format may lack the other fields.
            if (version := Versioned.read(file).format_version) != FORMAT_VERSION:
                raise InputError(
                    f"{path} has format_version {version}, and this fpharness reads up to "
                    f"{FORMAT_VERSION}. A newer release wrote it: upgrade fpharness."
                )
        return run

    def refuse_if_taken(self) -> None:
        if self.info_path.exists():
            raise InputError(f"{self.path} already holds a run. Add --resume to continue it, or choose another --out.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. --out takes a folder.")
        self.check_entries()
        ours = self._later_files if self._unfinished_mark.exists() else (*self._first_files, *self._later_files)
        if taken := [path for path in ours if os.path.lexists(path)]:
            raise InputError(f"A run would overwrite {taken[0]}. Choose another --out.")

    @contextmanager
    def being_made(self) -> Iterator[None]:
        """Mark the folder as unfinished during the block, so that if we are killed, the next run may overwrite it."""
        self.refuse_if_taken()
        write_file(self._unfinished_mark, "")
        for path in self._first_files:
            remove(path)
        yield
        remove(self._unfinished_mark)

    def _entries(self) -> Iterator[Path]:
        """Yield every path that we may read or write. A folder precedes its contents, so that it is checked first."""
        yield from self._own_paths
        checkpoints = (*self.checkpoints_path.glob("attempt-*"), self.checkpoints_path / "failure")
        for folder in (*checkpoints, self.pretrained_path, self.tensorboard_path, self.path / example_losses.FOLDER):
            yield folder
            yield from folder.glob("*")

    def check_entries(self, *more: Path) -> None:
        """Check the paths that fpharness uses, and ``more``. The user may keep anything else in the folder."""
        for path in chain(self._entries(), more):
            check_entry(path, self.path)

    def info(self) -> RunInfo:
        return RunInfo.read(self.info_path)

    def summary(self) -> Summary | None:
        """Return the run's summary, or None if it has not ended."""
        return Summary.read(self.summary_path) if self.summary_path.exists() else None

    def evidence(self) -> Evidence | None:
        """Return the run's evidence, or None if it has not ended or is from a release that recorded none."""
        return Evidence.read(self.evidence_path) if self.evidence_path.exists() else None

    def write_info(self, origin: RunOrigin, recipe: str) -> None:
        """Write ``run.json``. That file marks the folder as a run, so call this after writing the others."""
        info = origin.model_dump(exclude_none=True) | {"recipe": recipe}
        if not self.info_path.exists():  # a resume keeps the first hashes, since the files may have changed
            texts = (self.text_path(self.final_split, kind) for kind in ("src", "ref"))
            fixed = (self.tokenizer_path, self.pretrained_path, self.model_path, self.fingerprints_path, *texts)
            info["files"] = {name: sha256 for path in fixed for name, sha256 in self._hashes(path).items()}
        RunInfo.model_validate(info).write(self.info_path)

    def _hashes(self, path: Path) -> dict[str, str]:
        """Return the hash of a file, or of each file in a folder except hidden ones, such as ``.DS_Store``."""
        files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
        return {file.relative_to(self.path).as_posix(): sha256_of(file) for file in files if file.is_file()}

    def intact(self, path: Path) -> Path:
        """Return ``path``, after checking that this file or folder has not changed since the run began."""
        hashes = self.info().files or {} if self.info_path.exists() and path.exists() else {}
        recorded = {name: sha256 for name, sha256 in hashes.items() if name.partition("/")[0] == path.name}
        if recorded and (changed := recorded.items() ^ self._hashes(path).items()):
            raise InputError(
                f"{self.path / min(changed)[0]} is not as it was when the run began, and the run's results rest on it. "
                "Restore it, or copy the run folder again."
            )
        return path

    def events(self) -> Iterator[Event]:
        return read_events(self.events_path)

    def text_path(self, split: str, kind: str) -> Path:
        """Return the path of a held-out text. ``split`` is val or test, and ``kind`` is src, ref or hyp."""
        return self.path / f"{split}.{kind}"

    def read_text(self, split: str, kind: str) -> list[str]:
        path = self.intact(self.text_path(split, kind))
        try:
            return path.read_bytes().decode().replace("\r\n", "\n").split("\n")[:-1]
        except (FileNotFoundError, UnicodeDecodeError):
            raise InputError(f"{path} is missing or damaged. Copy the run folder again.") from None

    def write_text(self, split: str, kind: str, lines: list[str]) -> None:
        write_file(self.text_path(split, kind), "".join(line + "\n" for line in lines))

    @property
    def final_split(self) -> str:
        """Return the split on which the run is scored at its end."""
        return "test" if self.text_path("test", "src").exists() else "val"

    @property
    def quoted(self) -> str:
        return shlex.quote(str(self.path))

    def resume_command(self) -> str:
        return f"fpharness train --resume --out {self.quoted}"
