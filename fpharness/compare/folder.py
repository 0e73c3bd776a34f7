"""The files and run folders inside a comparison's folder.

The folder may have come from someone else. So before it is used, it is checked for links that lead out of it, and for
pipes and devices, which would block a reader.
"""

import os
import re
import shlex
from contextlib import suppress
from itertools import count
from pathlib import Path

from fpharness.compare.plan import ComparisonPlan
from fpharness.errors import InputError
from fpharness.json_record import JsonRecord
from fpharness.run.files.folder import RunFolder, check_entry, locked

_RUN_SUFFIX = re.compile(r"-seed[0-9]+(\.repeat)?(\.unfinished-[0-9]+)?$")


class Sharing(JsonRecord):
    """``sharing.json``: what else used the machine during each run. A run is not listed if that is unknown."""

    side_by_side: list[str]  # the runs that shared their cores or their GPU with another run
    other_work: dict[str, float]  # by run, the share of the cores that other programs used


class ComparisonFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan_path = path / "plan.json"
        self.result_path = path / "comparison.json"
        self.table_path = path / "comparison.md"
        self.report_path = path / "report.html"
        self.sharing_path = path / "sharing.json"

    @property
    def quoted(self) -> str:
        return shlex.quote(str(self.path))

    def recipe_path(self, name: str) -> Path:
        return self.path / "recipe" / f"{name}.toml"

    def arm_recipe_path(self, name: str, label: str) -> Path:
        return self.path / "arms" / label / f"{name}.toml"

    def rescored_path(self, run: RunFolder) -> Path:
        """Return the folder for losses that we compute later from a run's checkpoints. It is outside the run folder."""
        return self.path / "rescored" / run.path.name

    def format_costs_path(self, run: RunFolder) -> Path:
        return self.rescored_path(run) / run.format_costs_path.name

    def run(self, label: str, seed: int) -> RunFolder:
        return RunFolder(self.path / f"{label}-seed{seed}")

    def runs_of(self, label: str) -> list[RunFolder]:
        """Return the arm's runs that have begun, sorted by seed."""
        names = (path.parent.name for path in self.path.glob("*/run.json"))
        matches = (re.fullmatch(rf"{re.escape(label)}-seed([0-9]+)", name) for name in names)
        return [self.run(label, seed) for seed in sorted(int(match[1]) for match in matches if match)]

    def unfinished_seeds(self, label: str) -> list[int]:
        """Return the arm's seeds that have a log, and so were started, but have no result."""
        matches = (re.fullmatch(rf"{re.escape(label)}-seed([0-9]+)\.log", log.name) for log in self.path.glob("*.log"))
        summaries = {int(match[1]): self.run(label, int(match[1])).summary() for match in matches if match}
        return [seed for seed, end in summaries.items() if not end or end.status not in ("finished", "diverged")]

    def plan(self) -> ComparisonPlan | None:
        """Return the folder's plan, or None if it has none.

        An unreadable ``plan.json`` also gives None, since it may belong to another program.
        """
        check_entry(self.plan_path, self.path)
        try:
            plan = ComparisonPlan.read(self.plan_path)
        except (OSError, InputError):
            return None
        self._check_links()
        try:
            plan.check()
        except InputError as error:
            raise InputError(f"{self.plan_path} is damaged. {error} Repair it, or choose another folder.") from None
        return plan

    def sharing(self) -> Sharing:
        with suppress(OSError, InputError):
            check_entry(self.sharing_path, self.path)
            return Sharing.read(self.sharing_path)
        return Sharing(side_by_side=[], other_work={})

    def _check_links(self) -> None:
        for parent, folders, files in os.walk(self.path):
            for name in (*folders, *files):
                check_entry(Path(parent, name), self.path)
            if Path(parent).parent == self.path and _RUN_SUFFIX.search(parent):
                # A script may put links into its {out} folder. We never read that folder, so it needs no check.
                folders[:] = [name for name in folders if Path(parent, name) != RunFolder(Path(parent)).own_files_path]

    def refuse_if_taken(self, name: str, recipe_text: str = "") -> None:
        """Raise unless the folder is free for a new comparison.

        A comparison that was killed before it wrote its plan has left only its recipe, and may start again.
        """
        recipe = self.recipe_path(name)
        found = {*self.path.glob("[!.]*"), *recipe.parent.glob("[!.]*")}
        if recipe.parent.is_dir() and not recipe.parent.is_symlink():
            found.discard(recipe.parent)
            if recipe.is_file() and not recipe.is_symlink() and recipe.read_bytes() == recipe_text.encode():
                found.discard(recipe)
        if self.path.is_file() or found:
            raise InputError(f"{self.path} is not empty, and holds no comparison. Choose another --out.")
        self._check_links()


def set_aside(run: RunFolder, with_log: bool = False) -> None:
    """Rename a run's folder to ``NAME.unfinished-N``. It is not deleted, since it may hold a script's own files."""
    if run.path.exists():
        # This raises if the run is still training, which can happen if its comparison was killed.
        with locked(run.path):
            paths = (run.path.with_name(f"{run.path.name}.unfinished-{n}") for n in count(1))
            aside = next(path for path in paths if not path.exists())
        run.path.rename(aside)
        if with_log and (log := Path(f"{run.path}.log")).exists():
            log.replace(f"{aside}.log")


def home_of(file: Path) -> RunFolder | None:
    """Return the folder of the run or comparison that contains this TOML file, or None if there is none.

    Such a folder may come from someone else, so raise if the file is a link that leads out of it.
    """
    for path in (file, Path(os.path.realpath(file))):
        above = path.absolute().parents
        for depth, name in ((1, "recipe"), (2, "arms")):  # recipe/NAME.toml and arms/LABEL/NAME.toml
            if len(above) > depth and above[depth - 1].name == name and os.path.lexists(above[depth] / "plan.json"):
                (comparison := RunFolder(above[depth])).check_entries(path)
                return comparison
        run = RunFolder(path.parent)
        # A run that has lost its run.json is still recognized by the files beside its recipe.toml.
        signs = [run.info_path, run.events_path, run.summary_path] if path == run.recipe_path else [run.info_path]
        if any(map(os.path.lexists, signs)):
            run.check_entries(path)
            return run
    return None
