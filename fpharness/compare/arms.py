"""The arms of a comparison: what each entry of ``--precision`` means, and whether two arms can be compared."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.plan import ComparisonPlan, check_name
from fpharness.compare.results.pairing import CONTROL
from fpharness.compare.sweep import Sweep
from fpharness.errors import InputError
from fpharness.numerics.modes import find_mode
from fpharness.translation.recipe.files import (
    LAYER,
    Keys,
    anchor_paths,
    changed,
    override,
    parse_assignments,
    parse_keys,
    read_keys,
    to_toml,
)
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.trust import home_of

NUDGE = 1e-6


@dataclass(frozen=True)
class Arm:
    label: str
    keys: Keys  # its changes to the comparison's recipe
    file: Path | None = None  # if the user has just named one
    value: str | None = None  # of the key that is swept

    @property
    def is_mode(self) -> bool:
        return self.keys == {"precision.mode": self.label}

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """A mistake in an arm's keys says which arm it is in."""
        try:
            yield
        except InputError as error:
            if self.is_mode:
                raise
            raise InputError(f"{self.file or f'The arm {self.label}'}: {error}") from None

    def applied_to(self, recipe: Recipe) -> Recipe:
        with self.blamed():
            result = changed(recipe, self.keys)
            if result.seed != recipe.seed:
                raise InputError("An arm cannot set seed, because all arms share their seeds. Use --seed.")
            if not result.train.evaluate:
                raise InputError("compare needs each run's score, so train.evaluate cannot be false.")
        return result


def stored_arm(label: str, plan: ComparisonPlan, folder: ComparisonFolder) -> Arm:
    if label not in plan.arms:
        return Arm(label, {"precision.mode": label})
    return Arm(label, parse_keys(plan.arms[label], folder.path))


def _from_file(path: Path) -> Arm:
    home_of(path)  # it refuses a link out of someone's folder
    if path.stem.casefold() == CONTROL:
        raise InputError(f"{path} would be labelled {CONTROL}, which is the nudged baseline's label. Rename the file.")
    return Arm(check_name(path.stem, "the label of an arm"), read_keys(path), path)


def _arm(entry: str, earlier: Sequence[Arm], plan: ComparisonPlan, folder: ComparisonFolder) -> Arm:
    if entry == CONTROL:
        if not earlier:
            raise InputError(f"{CONTROL} repeats the baseline, so it cannot come first. Write fp32,{CONTROL}.")
        return Arm(CONTROL, earlier[0].keys | {"train.nudge": NUDGE}, earlier[0].file)
    if entry.casefold().endswith(".toml"):
        return _from_file(Path(os.path.expanduser(entry)))  # noqa: PTH111 (pathlib raises for an unknown user)
    try:
        mode = find_mode(entry).name
    except InputError as error:
        if entry in plan.arms:
            return stored_arm(entry, plan, folder)
        if Path(entry).is_file():
            return _from_file(Path(entry))
        raise InputError(f"{error} An arm can also be {CONTROL}, or a .toml file of recipe keys.") from None
    return Arm(mode, {"precision.mode": mode})


def choose_arms(entries: Iterable[str] | None, plan: ComparisonPlan, folder: ComparisonFolder) -> list[Arm]:
    """The arms that ``--precision`` names, or else the plan's."""
    arms = [stored_arm(label, plan, folder) for label in plan.modes] if entries is None else []
    for entry in entries or ():
        arms.append(_arm(entry.strip(), arms, plan, folder))
    labels = [arm.label.casefold() for arm in arms]  # some file systems ignore case
    for index, arm in enumerate(arms):
        if labels[index] in labels[:index]:
            raise InputError(
                f"Two arms have the label {arm.label}, and --precision needs two or more different ones. "
                "A file is labelled by its name without .toml, so rename or drop one."
            )
        if folder.runs_of(arm.label) and to_toml(stored_arm(arm.label, plan, folder).keys) != to_toml(arm.keys):
            remedy = "Keep the baseline" if arm.label == CONTROL else "Give this one another file name"
            raise InputError(
                f"{folder.path} has runs of an arm {arm.label} with other keys. {remedy}, or choose another --out."
            )
    if len(arms) < 2:
        raise InputError("--precision needs two or more different modes, as in fp32,fp16.")
    return arms


def with_arms(plan: ComparisonPlan, arms: Sequence[Arm]) -> ComparisonPlan:
    """The plan remembers an arm that is left out, since its runs stay."""
    labels = [arm.label for arm in arms]
    kept = {label: text for label, text in plan.arms.items() if label not in labels}
    texts = {arm.label: to_toml(arm.keys) for arm in arms if not arm.is_mode}
    return plan.model_copy(update={"modes": labels, "arms": kept | texts})


def sparing_the_baseline(arm: Arm, baseline: Arm, shared: Keys) -> Arm:
    """Keep the layers that all arms share from lowering the precision of the baseline, or of an arm in its mode.

    ``--layer head=amp-bf16`` is meant to raise a layer of an FP8 arm, and an FP32 baseline must stay in FP32.
    """
    ours, theirs = (find_mode((shared | each.keys).get("precision.mode", "fp32")) for each in (arm, baseline))
    layers = {key: mode for key, mode in shared.items() if key.startswith(LAYER) and key not in arm.keys}
    raised = {key: mode if find_mode(mode).is_as_precise_as(ours) else ours.name for key, mode in layers.items()}
    spared = ours == theirs and raised != layers and LAYER[:-1] not in arm.keys
    return replace(arm, keys=raised | arm.keys) if spared else arm


def trial_arms(arm: Arm, sweep: Sweep) -> list[Arm]:
    """The arm at each value, for the seed that chooses among them."""
    if sweep.key in arm.keys or sweep.key == "seed":
        raise InputError(f"{sweep.key} cannot be swept, since the arm {arm.label} or the comparison sets it.")
    labels = (
        check_name(f"{arm.label}@{quote(value, safe='')}", "the label of a sweep's run") for value in sweep.values
    )
    return [replace(arm, label=label, value=value) for label, value in zip(labels, sweep.values, strict=True)]


def with_value(arm: Arm, sweep: Sweep | None) -> Arm:
    """With its value of a swept recipe key among its keys."""
    if sweep is None or arm.value is None:
        return arm
    return replace(arm, keys=override(arm.keys, anchor_paths(parse_assignments([f"{sweep.key}={arm.value}"]), Path())))
