"""``plan.json``: a comparison's arms and options, stored so that it can be continued from its folder."""

from collections.abc import Iterable
from typing import Self

from fpharness.advice import limits
from fpharness.compare.sweep import Sweep, parse_sweep
from fpharness.errors import InputError
from fpharness.json_record import JsonRecord, Number
from fpharness.keys import Keys, parse_toml, set_options

_LONGEST_NAME = 200  # in bytes. File systems allow 255, and we append suffixes such as -seed1.log


def check_name(name: str, kind: str) -> str:
    """Return ``name``, or raise if it is not safe to use as a file name. ``kind`` says what it is, for the message."""
    fits = len(name.encode(errors="backslashreplace")) <= _LONGEST_NAME
    if not (name.strip(". ") and fits) or any(char in "/\\:" or char < " " for char in name):
        raise InputError(f"{name[:60]!r} cannot be {kind}: it must be a short, plain file name, without / \\ or :.")
    return name


class ScriptPlan(JsonRecord):
    command: list[str]
    directory: str  # the working directory in which the command runs
    sources: dict[str, str]  # the SHA-256 of each .py or .sh file that the command names
    seed: int  # the first seed
    keys: str  # the keys that all arms share, as TOML

    def shared_keys(self) -> Keys:
        return parse_toml(self.keys, "The comparison's plan")

    def options(self) -> list[str]:
        """Return the command-line options that give the seed and the shared keys."""
        return set_options(({"seed": self.seed} if self.seed != 1 else {}) | self.shared_keys())


class ComparisonPlan(JsonRecord):
    name: str  # the recipe's name, or the script's
    modes: list[str]  # the labels of the arms, with the baseline first
    seeds: int  # the number of seeds, before --settle adds any
    margin: Number  # in BLEU
    loss_margin: Number = limits.DEFAULT_LOSS_MARGIN
    nproc: int = 1
    # The keys of each arm that is not a plain mode, as TOML.
    arms: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    arm_files: dict[str, str] = {}  # noqa: RUF012 (by label, the path as it was typed)
    device: str | None = None
    corpus: dict[str, str] | None = None  # the SHA-256 of each split of a recipe's corpus
    script: ScriptPlan | None = None  # set if the runs are a script's
    # If --settle has added seeds to an arm, this has the arm's new total.
    settled: dict[str, int] = {}  # noqa: RUF012
    sweep: Sweep | None = None
    updates: int | None = None  # the length of the runs. For a recipe, it is needed only for a forecast
    horizon: int | None = None  # the length to forecast

    def seeds_of(self, label: str) -> int:
        """Return the arm's number of seeds. The baseline needs every seed that any arm has."""
        labels = self.modes if label == self.modes[0] else [label]
        return max(self.seeds, *(self.settled.get(each, 0) for each in labels))

    def with_more_seeds(self, labels: Iterable[str], added: int) -> Self:
        counts = {label: min(self.seeds_of(label) + added, limits.MOST_SEEDS) for label in labels}
        return self.model_copy(update={"settled": self.settled | counts})

    def options(self) -> list[str]:
        """Return the command-line options that reproduce this plan, except for its arms and any seeds from --settle."""
        values = {
            "--seeds": (self.seeds, limits.DEFAULT_SEEDS),
            "--loss-margin": (self.loss_margin, limits.DEFAULT_LOSS_MARGIN),
            "--margin": (self.margin, limits.DEFAULT_MARGIN),
            "--nproc": (self.nproc, 1),
            "--updates": (self.updates if self.script else None, None),  # a recipe's length is among its keys
            "--horizon": (self.horizon, None),
            "--sweep": (self.sweep, None),
        }
        return [word for flag, (value, default) in values.items() if value != default for word in (flag, str(value))]

    def check(self) -> None:
        check_name(self.name, "the name of a recipe")
        for label in (*self.modes, *self.arms):
            check_name(label, "the label of an arm")
        for seeds in (self.seeds, *self.settled.values()):
            limits.check_count("--seeds", seeds, limits.MOST_SEEDS)
        if self.sweep:
            parse_sweep(str(self.sweep))
            if any(len(losses) != len(self.sweep.values) for losses in self.sweep.losses.values()):
                raise InputError("Its sweep does not have one loss for each value.")
        limits.check_count("--nproc", self.nproc, limits.MOST_PROCESSES)
        for flag, length in (("--updates", self.updates), ("--horizon", self.horizon)):
            limits.check_count(flag, 1 if length is None else length, limits.MOST_UPDATES)
        limits.check_margin(self.margin)
        limits.check_loss_margin(self.loss_margin)
