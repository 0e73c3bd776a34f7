"""The arms of a comparison. An arm is one entry of ``--precision``: a label, and the keys that it changes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fpharness.compare.folder import ComparisonFolder, home_of
from fpharness.compare.plan import ComparisonPlan, check_name
from fpharness.compare.results.pairing import CONTROL
from fpharness.errors import InputError
from fpharness.keys import BACKWARD, LAYER, LAYERS, NO_SWITCH, SWITCH_TO, Keys, parse_toml, read_toml, to_toml
from fpharness.numerics.modes import Mode, find_mode
from fpharness.precision.settings import definitions_in

NUDGE = 1e-6  # the relative change to each initial weight in the control arm

AnchorPaths = Callable[[Keys, Path], Keys]  # makes the paths among the keys absolute, relative to a folder


@dataclass(frozen=True)
class Arm:
    label: str
    keys: Keys  # applied on top of the keys that all arms share
    file: Path | None = None  # set only if the command line names the arm's file
    swept_value: str | None = None
    updates: int | None = None  # its length, if that is shorter than the main runs'
    # A forecast's branch trains exactly like another arm until its switch. This is the label of that arm.
    trunk: str | None = None

    @property
    def is_plain_mode(self) -> bool:
        return self.keys == {"precision.mode": self.label}

    @property
    def is_users_own_file(self) -> bool:
        """Return True if the user named the arm's file, and that file did not come with a run or a comparison."""
        return self.file is not None and home_of(self.file) is None

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Prefix any InputError in the block with the arm's file or label."""
        try:
            yield
        except InputError as error:
            if self.is_plain_mode:
                raise
            raise InputError(f"{self.file or f'The arm {self.label}'}: {error}") from None


def choose_arms(
    entries: Iterable[str] | None, plan: ComparisonPlan, folder: ComparisonFolder, anchor_paths: AnchorPaths
) -> list[Arm]:
    """Return the arms that the ``entries`` of ``--precision`` name, or the plan's arms if that option is not given."""

    def stored(label: str) -> Arm:
        if label not in plan.arms:
            return Arm(label, {"precision.mode": label})
        keys = parse_toml(plan.arms[label], f"The arm {label} in {folder.plan_path}")
        return Arm(label, anchor_paths(keys, folder.path))

    def from_file(path: Path) -> Arm:
        home_of(path)  # raises if the file is a link that leads out of a run's folder
        if path.stem.casefold() == CONTROL:
            raise InputError(f"{path} would get the label {CONTROL}, which is reserved. Rename the file.")
        return Arm(check_name(path.stem, "the label of an arm"), anchor_paths(read_toml(path), path.parent), path)

    def parse(entry: str) -> Arm:
        if entry.casefold().endswith(".toml"):
            return from_file(Path(os.path.expanduser(entry)))  # noqa: PTH111 (pathlib raises for an unknown user)
        try:
            mode = find_mode(entry).name
        except InputError:
            if entry in plan.arms:
                return stored(entry)
            if Path(entry).is_file():
                return from_file(Path(entry))
            mode = check_name(entry, "an arm")  # the shared keys may define it, so ``_mode_of`` checks it later
        return Arm(mode, {"precision.mode": mode})

    arms = [stored(label) for label in plan.modes] if entries is None else []
    for entry in map(str.strip, entries or ()):
        arms.append(_control_of(arms) if entry == CONTROL else parse(entry))
    _check_labels(arms)
    for arm in arms:
        if folder.runs_of(arm.label) and to_toml(stored(arm.label).keys) != to_toml(arm.keys):
            remedy = "Keep the baseline" if arm.label == CONTROL else "Give this one another file name"
            raise InputError(
                f"{folder.path} has runs of an arm {arm.label} with other keys. {remedy}, or choose another --out."
            )
    return arms


def _control_of(earlier: Sequence[Arm]) -> Arm:
    if not earlier:
        raise InputError(f"{CONTROL} repeats the baseline, so it cannot come first. Write fp32,{CONTROL}.")
    return Arm(CONTROL, earlier[0].keys | {"train.nudge": NUDGE}, earlier[0].file)


def _check_labels(arms: Sequence[Arm]) -> None:
    if len(arms) < 2:
        raise InputError("--precision needs two or more different modes, as in fp32,fp16.")
    labels = [arm.label.casefold() for arm in arms]  # labels become folder names, and some file systems ignore case
    for index, arm in enumerate(arms):
        if labels[index] in labels[:index]:
            raise InputError(
                f"Two arms have the label {arm.label}, and --precision needs two or more different ones. "
                "A file's label is its name without .toml, so rename or drop one."
            )


def _mode_of(arm: Arm, shared: Keys) -> Mode:
    keys = shared | arm.keys
    with arm.named_in_errors():
        modes = definitions_in(keys)
        try:
            return find_mode(keys.get("precision.mode", "fp32"), modes)
        except InputError as error:
            hint = f" An arm can also be {CONTROL}, or a .toml file of recipe keys." if arm.is_plain_mode else ""
            raise InputError(f"{error}{hint}") from None


def protect_baseline(arm: Arm, baseline: Arm, shared: Keys) -> Arm:
    """Return the arm, with keys added so that no shared key lowers the baseline's precision.

    For example, ``--layer head=amp-bf16`` is meant to raise a layer of an FP8 arm, and must not lower that layer in an
    FP32 baseline. A shared backward mode or switch is cancelled likewise. Every arm that has the baseline's mode is
    protected in the same way.
    """
    if (mode := _mode_of(arm, shared)) != _mode_of(baseline, shared):
        return arm
    modes = definitions_in(shared | arm.keys)

    def lowers(name: str | None) -> bool:
        return name is not None and not find_mode(name, modes, mode).is_as_precise_as(mode)

    if BACKWARD not in arm.keys and lowers(shared.get(BACKWARD)):
        arm = replace(arm, keys={BACKWARD: None} | arm.keys)
    if SWITCH_TO not in arm.keys and lowers(shared.get(SWITCH_TO)):
        arm = replace(arm, keys=NO_SWITCH | arm.keys)
    if LAYERS in arm.keys:
        return arm
    layers = {key: name for key, name in shared.items() if key.startswith(LAYER) and key not in arm.keys}
    raised = {key: mode.name if lowers(name) else name for key, name in layers.items()}
    return arm if raised == layers else replace(arm, keys=raised | arm.keys)
