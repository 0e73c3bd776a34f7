"""The folder of a comparison. It may be someone else's, so nothing in it may lead out of it."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from fpharness.compare.plan import ComparisonPlan
from fpharness.errors import InputError
from fpharness.json_record import JsonRecord
from fpharness.run.files.folder import RunFolder, is_inside


class Sharing(JsonRecord):
    """``sharing.json``: what else had the machine while each run trained. A run that it lacks was not watched."""

    side_by_side: list[str]  # the runs that had another one on their cores or their GPU
    other_work: dict[str, float]  # the share of the cores that other programs used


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
        """Where the losses go that are computed from a run's checkpoints, so that the run stays as it is."""
        return self.path / "rescored" / run.path.name

    def run(self, label: str, seed: int) -> RunFolder:
        return RunFolder(self.path / f"{label}-seed{seed}")

    def runs_of(self, label: str) -> list[RunFolder]:
        """Those that have begun, in the order of their seeds."""
        names = (path.parent.name for path in self.path.glob("*/run.json"))
        matches = (re.fullmatch(rf"{re.escape(label)}-seed([0-9]+)", name) for name in names)
        return [self.run(label, seed) for seed in sorted(int(match[1]) for match in matches if match)]

    def unfinished_seeds(self, label: str) -> list[int]:
        """Return the seeds that were started, as their logs show, and that have no result."""
        matches = (re.fullmatch(rf"{re.escape(label)}-seed([0-9]+)\.log", log.name) for log in self.path.glob("*.log"))
        summaries = {int(match[1]): self.run(label, int(match[1])).summary() for match in matches if match}
        return [seed for seed, end in summaries.items() if not end or end.status not in ("finished", "diverged")]

    def plan(self) -> ComparisonPlan | None:
        """None if the folder holds no comparison, since a file of that name may be someone else's."""
        self._check_entry(self.plan_path)
        try:
            plan = ComparisonPlan.read(self.plan_path)
        except (OSError, InputError):
            return None
        self.check_links()
        try:
            plan.check()
        except InputError as error:
            raise InputError(f"{self.plan_path} is damaged. {error} Mend it, or choose another folder.") from None
        return plan

    def sharing(self) -> Sharing:
        with suppress(OSError, InputError):
            self._check_entry(self.sharing_path)
            return Sharing.read(self.sharing_path)
        return Sharing(side_by_side=[], other_work={})

    def check_links(self) -> None:
        for parent, folders, files in os.walk(self.path):
            for name in (*folders, *files):
                self._check_entry(Path(parent, name))
            if Path(parent).parent == self.path and re.search(r"-seed[0-9]+(\.repeat)?(\.unfinished-[0-9]+)?$", parent):
                folders[:] = [name for name in folders if Path(parent, name) != RunFolder(Path(parent)).own_files_path]

    def _check_entry(self, path: Path) -> None:
        if path.is_symlink() and not is_inside(path, self.path):
            raise InputError(
                f"{path} is a link that leads out of {self.path}, and a comparison follows no such link. "
                "Remove it, or put a copy in its place."
            )
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a device, a pipe or a socket, which has no place in a comparison. Remove it.")

    def refuse_if_taken(self, name: str, recipe_text: str = "") -> None:
        """For a new comparison. One that was killed before it wrote its plan has left just its recipe."""
        recipe = self.recipe_path(name)
        found = {*self.path.glob("[!.]*"), *recipe.parent.glob("[!.]*")}
        ours = {recipe.parent} if recipe.parent.is_dir() and not recipe.parent.is_symlink() else set()
        if ours and recipe.is_file() and not recipe.is_symlink() and recipe.read_bytes() == recipe_text.encode():
            ours.add(recipe)
        if self.path.is_file() or found - ours:
            raise InputError(f"{self.path} is not empty, and holds no comparison. Choose another --out.")
        self.check_links()
