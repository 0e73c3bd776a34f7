"""The run folder: its files, its format version and its lock."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from fpharness.errors import InputError
from fpharness.recipe.files import keys_of, parse_keys, read_keys, to_toml, validate
from fpharness.recipe.schema import Recipe
from fpharness.run.events import Event, read_events
from fpharness.run.fingerprints import count_known
from fpharness.run.info import FORMAT_VERSION, RunInfo, RunOrigin, Versioned
from fpharness.run.summary import Summary
from fpharness.storage import write_file
from fpharness.translation.score_warnings import score_warnings


def fresh_path(label: str) -> Path:
    """A name under ``runs/`` that nothing has yet."""
    stem = f"{Path(label).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system drops the lock when its holder dies, so it is never stale."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", timeout=0).acquire()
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
        self.model_path = path / "model_class.py"
        self.checkpoints_path = path / "checkpoints"
        self.fingerprints_path = path / "train.fingerprints"

    @classmethod
    def open(cls, path: Path | str) -> "RunFolder":
        run = cls(Path(path))
        if not run.info_path.is_file():
            raise InputError(f"There is no run in {path}. Name a folder that `fpharness train` wrote.")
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
        ours = (self.recipe_path, self.events_path, self.summary_path, self.tokenizer_path, self.checkpoints_path)
        texts = (self.text_path(split, kind) for split in ("val", "test") for kind in ("src", "ref", "hyp"))
        if taken := [path for path in (*ours, self.model_path, *texts) if path.exists()]:
            raise InputError(f"A run would overwrite {taken[0]}. Choose another --out.")

    def info(self) -> RunInfo:
        return RunInfo.read(self.info_path)

    def summary(self) -> Summary | None:
        """None until the run has finished or diverged."""
        return Summary.read(self.summary_path) if self.summary_path.exists() else None

    def recipe(self) -> Recipe:
        return validate(read_keys(self.recipe_path))

    def last_used_recipe(self) -> Recipe:
        """The recipe as training last took it up, whatever has been done to ``recipe.toml`` since."""
        return validate(parse_keys(self.info().recipe, self.path))

    def write_recipe(self, recipe: Recipe, origin: RunOrigin) -> None:
        """Write ``recipe.toml``, and then ``run.json``, which is what makes the folder a run."""
        keys = keys_of(recipe)
        file, _, name = recipe.model.arch.rpartition(":")
        if file.endswith(".py"):  # a copy keeps the folder whole wherever it goes
            write_file(self.model_path, Path(file).read_bytes())
            keys["model.arch"] = f"{self.model_path.name}:{name}"
        write_file(self.recipe_path, to_toml(keys))
        RunInfo.model_validate(origin.model_dump() | {"recipe": to_toml(keys)}).write(self.info_path)

    def events(self) -> Iterator[Event]:
        return read_events(self.events_path)

    def text_path(self, split: str, kind: str) -> Path:
        """``val`` or ``test``; and ``src``, ``ref`` or ``hyp``."""
        return self.path / f"{split}.{kind}"

    def read_text(self, split: str, kind: str) -> list[str]:
        return self.text_path(split, kind).read_bytes().decode().replace("\r\n", "\n").split("\n")[:-1]

    def write_text(self, split: str, kind: str, lines: list[str]) -> None:
        write_file(self.text_path(split, kind), "".join(line + "\n" for line in lines))

    def overlap(self, sources: Sequence[str]) -> int:
        """How many of ``sources`` the run was trained on; 0 if its folder does not tell."""
        return count_known(self.fingerprints_path, sources)

    def score_warnings(self) -> list[str]:
        """Why the score of the final test cannot be trusted."""
        sources, references, hypotheses = (self.read_text(self.final_split, kind) for kind in ("src", "ref", "hyp"))
        return score_warnings(hypotheses, references, self.recipe().score, self.overlap(sources))

    @property
    def final_split(self) -> str:
        """The split on which the run is scored at its end."""
        return "test" if self.text_path("test", "src").exists() else "val"

    @property
    def quoted(self) -> str:
        return shlex.quote(str(self.path))

    def resume_command(self) -> str:
        return f"fpharness train --resume --out {self.quoted}"
