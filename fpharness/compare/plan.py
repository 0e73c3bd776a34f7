"""``plan.json``: what a comparison set out to do, so that it can be continued."""

from fpharness.advice import limits
from fpharness.compare.sweep import Sweep, parse_sweep
from fpharness.errors import InputError
from fpharness.json_record import JsonRecord, Number

_LONGEST_NAME = 200  # in bytes; a file system allows 255, and we add to it


def check_name(name: str, kind: str) -> str:
    """A label or a recipe's name becomes part of a path, so it must not lead anywhere else."""
    fits = len(name.encode(errors="backslashreplace")) <= _LONGEST_NAME
    if not (name.strip(". ") and fits) or any(char in "/\\:" or char < " " for char in name):
        raise InputError(f"{name[:60]!r} cannot be {kind}: it must be a short, plain file name, without / \\ or :.")
    return name


class ScriptPlan(JsonRecord):
    command: list[str]
    directory: str  # in which it was typed
    sources: dict[str, str]  # the SHA-256 of each script that it names
    seed: int  # the first
    keys: str  # TOML, which all arms share


class ComparisonPlan(JsonRecord):
    name: str  # of the recipe or the script
    modes: list[str]  # the labels of the arms, the baseline first
    seeds: int
    margin: Number  # in BLEU
    loss_margin: Number = limits.DEFAULT_LOSS_MARGIN
    nproc: int = 1
    arms: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it) TOML, for each label that is not just a mode
    device: str | None = None
    corpus: dict[str, str] | None = None  # the SHA-256 of each split, once it has been read
    script: ScriptPlan | None = None  # in place of a recipe
    settled: dict[str, int] = {}  # noqa: RUF012 the seeds of each arm to which --settle has added some
    sweep: Sweep | None = None

    def seeds_of(self, label: str) -> int:
        """The baseline has as many as any arm."""
        labels = self.modes if label == self.modes[0] else [label]
        return max(self.seeds, *(self.settled.get(each, 0) for each in labels))

    def check(self) -> None:
        check_name(self.name, "the name of a recipe")
        for label in (*self.modes, *self.arms):
            check_name(label, "the label of an arm")
        for seeds in (self.seeds, *self.settled.values()):
            limits.check_count("--seeds", seeds, limits.MOST_SEEDS)
        if self.sweep:
            parse_sweep(f"{self.sweep.key}={','.join(self.sweep.values)}")
            if any(len(losses) != len(self.sweep.values) for losses in self.sweep.losses.values()):
                raise InputError("Its sweep has losses of other values.")
        limits.check_count("--nproc", self.nproc, limits.MOST_PROCESSES)
        limits.check_margin(self.margin)
        limits.check_loss_margin(self.loss_margin)
