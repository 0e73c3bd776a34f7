"""The jobs of a script's comparison: the user's command, run once for each arm and seed.

The folder may be someone else's. A command or argument that is found only in the folder therefore runs only with
``--trust-code``, and otherwise the user must type it again.
"""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fpharness.compare.arms import Arm, protect_baseline
from fpharness.compare.draft import Draft, Options, draft_comparison
from fpharness.compare.folder import ComparisonFolder, set_aside
from fpharness.compare.jobs import Job
from fpharness.compare.plan import ComparisonPlan, ScriptPlan
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.results.pairing import has_format_cost
from fpharness.compare.results.records import RunRecord
from fpharness.compare.script.command import ARGS, args_of, fill_placeholders, read_plan, write_plan
from fpharness.compare.script.job import ScriptJob, fault_of
from fpharness.compare.script.records import READER, record_of
from fpharness.compare.script.settings import FIELDS, parse_assignments, settings_from
from fpharness.compare.verdicts.objections import objection_to
from fpharness.compare.verdicts.statistics import LEAST_SEEDS
from fpharness.errors import InputError
from fpharness.keys import Keys, merge, to_toml
from fpharness.machine.load import core_count
from fpharness.run.files.folder import RunFolder, fresh_path
from fpharness.run.files.info import ScriptSettings
from fpharness.run.masking import MASK, masked_words
from fpharness.storage import sha256_of

_SOURCE_SUFFIXES = (".py", ".sh")


class ScriptSource:
    """A ``JobSource``. Without a ``command``, it continues the comparison in ``out``."""

    reader = READER
    needs_trust = True

    def __init__(
        self, command: list[str] | None, changes: Keys, out: Path | None, options: Options, trust_code: bool
    ) -> None:
        if command == []:
            raise InputError("Give the command after --, as in -- python train.py.")
        name = next((Path(word).stem for word in command or () if word.endswith(_SOURCE_SUFFIXES)), "script")
        folder = ComparisonFolder(out or fresh_path(f"compare-{name}"))
        stored = read_plan(folder)
        if stored and not stored.script:
            raise InputError(f"{out} holds the comparison of a recipe. Choose another --out.")
        draft = draft_comparison(name, folder, stored, options)
        if not stored:
            folder.refuse_if_taken(name)
        self._script = _script_plan(stored.script if stored else None, command, changes, trust_code)
        _check_length(self._script.command, draft)
        self._outdated = _outdated_runs(self._script, draft)
        self._arms: dict[str, Arm] = {}
        self.draft = replace(
            draft,
            plan=draft.plan.model_copy(update={"script": self._script}),
            first_seed=self._script.seed,
            missing_consent=self._missing_consent(draft, command is not None, trust_code),
        )

    def prepare(self, arms: Sequence[Arm]) -> dict[str, str]:
        draft, stored = self.draft, self.draft.stored
        self._arms = {arm.label: arm for arm in arms}
        settings = [self._settings_of(arm, draft.first_seed) for arm in arms]
        no_more_arms = (
            stored and set(draft.plan.modes) <= set(stored.modes) and (stored.horizon or not draft.plan.horizon)
        )
        if stored and no_more_arms and draft.plan.seeds <= stored.seeds:
            return {}
        # The plan asks for new runs. Check them before the plan is saved, so that an error leaves the folder as it was.
        if draft.missing_consent:
            raise InputError(draft.missing_consent)
        first_run = draft.folder.run(arms[0].label, draft.first_seed)
        is_kept = not (self._outdated or fault_of(first_run))
        if is_kept and record_of(first_run).setup.plan.layers != settings[0].plan.layers:
            raise InputError(
                f"An earlier release let --layer lower the baseline's precision in {draft.folder.path}, so new runs "
                "would not match the stored ones. Choose another --out."
            )
        return {}

    def save(self, plan: ComparisonPlan) -> None:
        while self._outdated:
            set_aside(self._outdated.pop(), with_log=True)
        write_plan(plan, self.draft.folder)

    def job(self, label: str, seed: int, run: RunFolder, loss_only: bool) -> Job:
        arm, sweep = self._arms[label], self.draft.plan.sweep
        values = {"out": str(run.own_files_path.absolute()), "seed": str(seed)}
        settings = self._settings_of(arm, seed)
        if settings.updates:
            values["updates"] = str(settings.updates)
        if sweep and arm.swept_value:
            values[sweep.key] = arm.swept_value
        return ScriptJob(
            label,
            seed,
            run,
            updates=0,
            command=fill_placeholders(self._command_of(arm), values),
            directory=self._script.directory,
            settings=settings,
            sources=list(self._script.sources),
            is_baseline=label == next(iter(self._arms)),
            others={} if loss_only else self._others_for(label, seed),
        )

    def _others_for(self, label: str, seed: int) -> dict[str, ScriptSettings]:
        """Return the arms whose trend this run measures. Only the baseline's first few seeds measure any."""
        baseline, *labels = self.draft.plan.modes
        if label != baseline or seed >= self.draft.first_seed + LEAST_SEEDS:
            return {}
        own = self._settings_of(self._arms[label], seed).plan
        settings = {other: self._settings_of(self._arms[other], seed) for other in labels}
        return {other: each for other, each in settings.items() if has_format_cost(each.plan, own)}

    def estimate(self, jobs: Sequence[Job], devices: Sequence[str]) -> str:
        text = "Each run's output goes to a log beside its folder. The first run will show how long each one takes."
        if len(devices) == 1 < core_count():
            text += " If the runs share no files, `--jobs 2` runs two at once, which is faster for a small model."
        return text

    def measure(self, compared: ComparedRuns) -> ComparedRuns:
        return compared

    def _command_of(self, arm: Arm) -> list[str]:
        with arm.named_in_errors():
            return [*self._script.command, *args_of(arm.keys)]

    def _settings_of(self, arm: Arm, seed: int) -> ScriptSettings:
        command, swept = self._command_of(arm), None
        if sweep := self.draft.plan.sweep:
            placeholder, assignment = f"{{{sweep.key}}}", f"{sweep.key}={arm.swept_value}"
            if sweep.key in ("out", "seed") or (sweep.key == "updates" and self.draft.plan.updates):
                raise InputError(f"{sweep.key} cannot be swept, since the comparison fills in {placeholder} itself.")
            if any(placeholder in word for word in command):
                swept = assignment
            elif sweep.key in FIELDS:
                arm = replace(arm, keys=merge(arm.keys, parse_assignments([assignment])))
            else:
                raise InputError(f"To sweep {sweep.key}, put {placeholder} into the command, where its value belongs.")
        shared = self._script.shared_keys()
        with arm.named_in_errors():
            own = protect_baseline(arm, self.draft.arms[0], shared).keys
            keys = merge(shared, {key: own[key] for key in own if key != ARGS})
            settings = settings_from(keys, seed, arm.updates or self.draft.plan.updates)
        return settings.model_copy(update={"args": masked_words(args_of(arm.keys)) or None, "swept": swept})

    def _missing_consent(self, draft: Draft, command_was_typed: bool, trust_code: bool) -> str | None:
        """Return why no job may start, or None if the user has typed or trusted every word that the jobs would run."""
        if not (command_was_typed or trust_code):
            return (
                f"Continuing would run the command that {draft.folder.path} names: "
                f"{shlex.join(masked_words(self._script.command))}\n"
                "If you trust it, type it again after --, or add --trust-code."
            )
        if not trust_code and (words := _arguments_from_a_folder(draft)):
            return (
                "Continuing would add these arguments, which come from a folder, to the command: "
                f"{shlex.join(masked_words(words))}\n"
                "If you trust them, name the arm's own file or give --sweep again, or add --trust-code."
            )
        if draft.stored and any(MASK in word for arm in draft.arms for word in self._command_of(arm)):
            return f"{draft.folder.path} holds its command with the secrets masked. Type it again after --."
        return None


def _check_length(command: Sequence[str], draft: Draft) -> None:
    """Raise unless ``--updates`` and the placeholder that passes it to the script are given together."""
    plan, words = draft.plan, [*command, *(word for arm in draft.arms for word in args_of(arm.keys))]
    has_placeholder = any("{updates}" in word for word in words) and not (plan.sweep and plan.sweep.key == "updates")
    if (plan.updates or plan.horizon) and not has_placeholder:
        raise InputError(
            f"{'--horizon' if plan.horizon else '--updates'} needs to set the script's length. Put {{updates}} into "
            "the command, as in --steps {updates}, and make the learning-rate schedule end after that many updates."
        )
    if has_placeholder and not plan.updates:
        raise InputError("The command has {updates} in it, so give that length with --updates, as in --updates 1000.")


def _arguments_from_a_folder(draft: Draft) -> list[str]:
    """Return the arguments that the arms and the sweep would add to the command, and that the user did not give."""
    words = [word for arm in draft.arms if not arm.is_users_own_file for word in args_of(arm.keys)]
    sweep = draft.plan.sweep
    if sweep and draft.options.sweep is None and sweep.numbers() is None:  # numbers are harmless
        words += sweep.values
    return words


def _script_plan(stored: ScriptPlan | None, command: list[str] | None, changes: Keys, trust_code: bool) -> ScriptPlan:
    """Return the command and the shared keys. Whatever the user does not give comes from the stored plan."""
    keys = {"seed": stored.seed} | stored.shared_keys() if stored else {}
    keys |= changes
    first_seed = keys.pop("seed", 1)
    seed = settings_from({}, first_seed, None).seed
    if command:
        directory = str(Path.cwd())
        sources = _hash_sources(command, directory)
    else:
        assert stored is not None
        command, directory = stored.command, stored.directory
        sources = _hash_sources(command, directory) if trust_code else stored.sources
    return ScriptPlan(command=command, directory=directory, sources=sources, seed=seed, keys=to_toml(keys))


def _hash_sources(command: Sequence[str], directory: str) -> dict[str, str]:
    # An argument of 256 characters or more is not a file name, and looking it up would raise an error.
    paths = {word: Path(directory, word) for word in command if word.endswith(_SOURCE_SUFFIXES) and len(word) < 256}
    return {word: sha256_of(path) for word, path in paths.items() if path.is_file()}


def _outdated_runs(script: ScriptPlan, draft: Draft) -> list[RunFolder]:
    """Return the runs that a changed script or command makes obsolete.

    If those runs could still give a verdict, raise an error instead, so that they are not discarded.
    """
    if not (draft.stored and (stored := draft.stored.script)):
        return []
    names = {"command": "command", "sources": "version of the script", "seed": "--seed", "keys": "--set"}
    if stored.command == masked_words(script.command):  # the user has typed the secrets that the folder masks
        del names["command"]
    changes = [name for field, name in names.items() if getattr(stored, field) != getattr(script, field)]
    changes += ["--updates"] if draft.stored.updates != draft.plan.updates else []
    if not changes:
        return []
    runs = [RunFolder.open_any(path.parent) for path in draft.folder.path.glob("*-seed*/run.json")]
    runs = [run for run in runs if ".unfinished-" not in run.path.name]
    if _could_give_a_verdict([run for run in runs if run.path.suffix != ".repeat"], draft.stored.modes):
        raise InputError(f"{draft.folder.path} has runs with another {changes[0]}. Choose another --out.")
    return runs


def _could_give_a_verdict(runs: Sequence[RunFolder], arms: Sequence[str]) -> bool:
    """Return False if no run is usable, or if the runs already show that no arm can get a verdict."""
    labels = [run.path.name.rpartition("-seed")[0] for run in runs]
    are_trials = set(arms).isdisjoint(labels)  # a sweep's trials have labels of their own
    groups: dict[str, list[RunRecord]] = {label: [] for label in (*([] if are_trials else arms), *sorted(labels))}
    for label, run in zip(labels, runs, strict=True):
        if not fault_of(run):
            groups[label].append(record_of(run))
    objections = [objection_to(label, groups) for label in list(groups)[1:] or list(groups)]
    return any(groups.values()) and not all(objection and objection.final for objection in objections)
