"""A comparison whose runs are those of a user's command, which opens a ``Run``."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fpharness.compare.arms import Arm, sparing_the_baseline, with_value
from fpharness.compare.comparison import Comparison, Options
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.jobs import Job
from fpharness.compare.plan import ComparisonPlan, ScriptPlan
from fpharness.compare.results.records import Groups, RunRecord, paired
from fpharness.compare.script.command import ARGS, args_of, filled_in, with_secrets, write_plan
from fpharness.compare.script.job import ScriptJob, fault_of, set_aside
from fpharness.compare.verdicts.objections import Objection, objection_to
from fpharness.compare.verdicts.one_experiment import UNPAIRED_REMEDY, cache_builders
from fpharness.errors import InputError
from fpharness.observer import Observer
from fpharness.precision.settings import SCALER_KEYS
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.info import ScriptSettings
from fpharness.run.masking import MASK, masked_words
from fpharness.storage import sha256_of
from fpharness.translation.experiments.compare.source import RecipeComparison
from fpharness.translation.experiments.records import record_of
from fpharness.translation.recipe.files import LAYER, Keys, changed, override, parse_keys, to_toml
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.trust import home_of
from fpharness.translation.training.request import Request

_KEYS = {
    "train.nudge",
    "optimizer.moments",
    *(f"precision.{name}" for name in ("mode", "layers", "target", *SCALER_KEYS)),
}
_SOURCES = (".py", ".sh")
_OUR_PLACEHOLDERS = ("out", "seed")


def comparison_for(request: Request, command: list[str] | None, options: Options, observer: Observer) -> Comparison:
    earlier = ComparisonFolder(request.out).plan() if request.out else None
    if command is None and not (earlier and earlier.script):
        return RecipeComparison(request, options, observer)
    if earlier and not earlier.script:
        raise InputError(f"{request.out} holds the comparison of a recipe. Choose another --out.")
    return ScriptComparison(request, command, options, observer)


def _settings(keys: Keys, seed: int) -> ScriptSettings:
    if foreign := [key for key in keys if key not in _KEYS and not key.startswith(LAYER)]:
        raise InputError(
            f"{foreign[0]} means nothing to a script, which has its own model, data and optimizer. It takes "
            f"precision.mode, precision.layers, precision.target, optimizer.moments, and the keys of the loss scale: "
            f"{', '.join(SCALER_KEYS)}. An arm's file can also add words to the command, with {ARGS}."
        )
    recipe = changed(Recipe(), keys | {"seed": seed})
    precision = recipe.precision
    scaler = {name: getattr(precision, name) for name in SCALER_KEYS if keys.get(f"precision.{name}") is not None}
    return ScriptSettings(
        seed=recipe.seed,
        precision=precision.mode,
        layers=precision.layers,
        target=precision.target,
        scaler=scaler,
        nudge=recipe.train.nudge,
        moments=keys.get("optimizer.moments"),
    )


def _sources(command: Sequence[str], directory: str) -> dict[str, str]:
    paths = {word: Path(directory, word) for word in command if word.endswith(_SOURCES) and len(word) < 256}
    return {word: sha256_of(path) for word, path in paths.items() if path.is_file()}


class ScriptComparison(Comparison):
    def __init__(self, request: Request, command: list[str] | None, options: Options, observer: Observer) -> None:
        unfit = {
            "A recipe": request.recipe,
            "--device": request.device,
            "--nproc": options.nproc,
            "--margin": options.margin,
        }
        if given := [name for name, value in unfit.items() if value is not None]:
            raise InputError(f"{given[0]} does not go with a script, whose own options come after -- and its name.")
        if command == []:
            raise InputError("Give the command after --, as in -- python train.py.")
        name = next((Path(word).stem for word in command or () if word.endswith(_SOURCES)), "script")
        super().__init__(name, request.out, options, observer)
        self._may_run = command is not None or request.trust_code
        self._stale: list[RunFolder] = []  # the runs of a command or a script that has since been mended
        self._script = self._choose_script(request.changes, command)
        self._untrusted_words = [] if request.trust_code else self._words_from_elsewhere(options)
        self.plan = self.plan.model_copy(update={"script": self._script})
        self._first_seed = self._script.seed
        self._prepared: dict[str, Arm] = {}
        self._reported: set[str] = set()
        self._repeat: Job | None = None
        self._made_again: set[Path] = set()

    def _choose_script(self, changes: Keys, command: list[str] | None) -> ScriptPlan:
        stored = self._earlier.script if self._earlier else None
        if stored is None:
            self._folder.refuse_if_taken(self.plan.name)
        keys = ({"seed": stored.seed} | parse_keys(stored.keys, self.folder) if stored else {}) | changes
        seed = _settings(keys, keys.pop("seed", 1)).seed
        directory = stored.directory if stored and command is None else str(Path.cwd())
        command = command or (stored.command if stored else [])
        sources = _sources(command, directory) if self._may_run or not stored else stored.sources
        script = ScriptPlan(command=command, directory=directory, sources=sources, seed=seed, keys=to_toml(keys))
        causes = {"command": "command", "sources": "version of the script", "seed": "--seed", "keys": "--set"}
        if stored and stored.command == masked_words(command):  # the folder came without its secrets
            del causes["command"]
        if other := [cause for key, cause in causes.items() if stored and getattr(stored, key) != getattr(script, key)]:
            self._stale = [RunFolder.open_any(path.parent) for path in self.folder.glob("*-seed*/run.json")]
            self._stale = [run for run in self._stale if ".unfinished-" not in run.path.name]
            if self._are_of_use([run for run in self._stale if run.path.suffix != ".repeat"]):
                raise InputError(f"{self.folder} has runs with another {other[0]}. Choose another --out.")
        return script

    def _are_of_use(self, runs: Sequence[RunFolder]) -> bool:
        """Return False if no run has ended well, or if the runs have shown that no arm can get a verdict."""
        assert self._earlier is not None
        labels = [run.path.name.rpartition("-seed")[0] for run in runs]
        first = self._earlier.modes if set(self._earlier.modes) & set(labels) else ()  # else they are a sweep's trials
        groups: dict[str, list[RunRecord]] = {label: [] for label in (*first, *sorted(labels))}
        for label, run in zip(labels, runs, strict=True):
            groups[label] += [] if fault_of(run) else [record_of(run)]
        objections = [objection_to(label, groups) for label in list(groups)[1:] or list(groups)]
        return any(groups.values()) and not all(objection and objection.final for objection in objections)

    def _words_from_elsewhere(self, options: Options) -> list[str]:
        """Return what a folder would add to the command, and the user has not just named. Numbers are harmless."""
        words = [word for arm in self._arms if not arm.file or home_of(arm.file) for word in args_of(arm.keys)]
        sweep = self.plan.sweep
        return words + (sweep.values if sweep and options.sweep is None and sweep.numbers() is None else [])

    def _stored_plan(self) -> ComparisonPlan | None:
        return (plan := super()._stored_plan()) and with_secrets(plan, self._folder)

    def _write_plan(self) -> None:
        while self._stale:
            set_aside(self._stale.pop(), with_log=True)
        write_plan(self.plan, self._folder)

    def _set_aside_stale_runs(self) -> None:
        """The cause may have been outside the script, as with a config file that the user has since restored."""
        baseline, *arms = self.plan.modes
        for label in arms if self._may_run and not self._untrusted_words else ():
            while (objection := objection_to(label, groups := self._groups())) and not objection.comparable:
                at_fault = baseline if objection_to(label, {**groups, label: []}) == objection else label
                if not (runs := [record for record in groups[at_fault] if record.script]):
                    break
                newest = max(runs, key=lambda record: record.script.began if record.script else 0)
                for run in (newest.run, *(RunFolder(record.run.repeat_path) for record in groups[baseline])):
                    set_aside(run, with_log=True)
                del self._records[newest.run.path]

    @property
    def needs_trust(self) -> bool:
        return True

    def _words_of(self, arm: Arm) -> list[str]:
        with arm.blamed():
            return [*self._script.command, *args_of(arm.keys)]

    def _settings_of(self, arm: Arm, seed: int) -> ScriptSettings:
        sweep, args, swept = self.plan.sweep, masked_words(self._words_of(arm)[len(self._script.command) :]), None
        if sweep and sweep.key in _OUR_PLACEHOLDERS:
            raise InputError(f"{sweep.key} cannot be swept, since the comparison fills in {{{sweep.key}}} itself.")
        if sweep and any(f"{{{sweep.key}}}" in word for word in self._words_of(arm)):
            swept = f"{sweep.key}={arm.value}"
        elif sweep and sweep.key in _KEYS:
            arm = with_value(arm, sweep)
        elif sweep:
            raise InputError(f"To sweep {sweep.key}, put {{{sweep.key}}} into the command, where its value belongs.")
        shared = parse_keys(self._script.keys, self.folder)
        with arm.blamed():
            own = sparing_the_baseline(arm, self._arms[0], shared).keys
            settings = _settings(override(shared, {key: own[key] for key in own if key != ARGS}), seed)
        return settings.model_copy(update={"args": args or None, "swept": swept})

    def _prepare(self, arms: Sequence[Arm]) -> None:
        self._prepared = {arm.label: arm for arm in arms}
        for arm in arms:
            self._settings_of(arm, self._first_seed)
        if self._asks_for_more():
            self._check_consent()
            stored = self._folder.run(arms[0].label, self._first_seed)
            layers = record_of(stored).setup.plan.layers if not (self._stale or fault_of(stored)) else None
            if layers not in (None, self._settings_of(arms[0], self._first_seed).plan.layers):
                raise InputError(
                    f"--layer lowered the baseline in {self.folder}, and no longer does. Choose another --out."
                )

    def _asks_for_more(self) -> bool:
        """Before the plan is written, so that a refusal changes nothing."""
        stored = self._earlier
        return not stored or self.plan.seeds > stored.seeds or not set(self.plan.modes) <= set(stored.modes)

    def _job(self, label: str, seed: int, loss_only: bool) -> Job:
        return self._job_in(self._folder.run(label, seed), label, seed)

    def _job_in(self, run: RunFolder, label: str, seed: int) -> Job:
        script, arm = self._script, self._prepared[label]
        values = {"out": str(run.own_files_path.absolute()), "seed": str(seed)}
        values |= {self.plan.sweep.key: arm.value} if self.plan.sweep and arm.value else {}
        command, settings = filled_in(self._words_of(arm), values), self._settings_of(arm, seed)
        return ScriptJob(label, seed, run, 0, command, script.directory, settings, list(script.sources))

    def _check_consent(self) -> None:
        if not self._may_run:
            raise InputError(
                f"Going on would run the command that {self.folder} names: "
                f"{shlex.join(masked_words(self._script.command))}\n"
                "If you trust it, type it again after --, or add --trust-code."
            )
        if self._untrusted_words:
            raise InputError(
                "Going on would add these words, which come from a folder, to the command: "
                f"{shlex.join(masked_words(self._untrusted_words))}\n"
                "If you trust them, name the arm's own file or give --sweep again, or add --trust-code."
            )
        if self._earlier and any(MASK in word for arm in self._arms for word in self._words_of(arm)):
            raise InputError(f"{self.folder} holds its command with the secrets masked. Type it again after --.")

    def _objection(self, label: str, groups: Groups, waiting: list[Job]) -> Objection | None:
        """Two runs with one seed may differ by chance or by their data. A repeat of the baseline's shows which."""
        objection, (name, baseline) = objection_to(label, groups), next(iter(groups.items()))
        for record in cache_builders(baseline, groups[label]) if self._seconds and not objection else ():
            if self._records.pop(record.run.path, None) and record.run.path not in self._made_again:
                self._observer.note(f"{record.name} drew other random numbers as it built a cache, so it runs again.")
                self._made_again.add(record.run.path)
                set_aside(record.run, with_log=True)
                waiting.insert(0, self._job(name if record in baseline else label, record.setup.seed, False))
        if not objection or objection.remedy != UNPAIRED_REMEDY or not self._may_run:
            return objection
        if self._repeat is None and not any(record.repeat() for record in baseline):
            first = paired(baseline, groups[label])[0][0]
            self._observer.note(f"{objection.cause}. Repeating {first.name}, to see whether that is by chance.")
            self._repeat = self._job_in(RunFolder(first.run.repeat_path), name, first.setup.seed)
            waiting.insert(0, self._repeat)
        return None if self._repeat and not (self._repeat.done or name in self._absent) else objection

    def _forecast(self, jobs: Sequence[Job], places: Sequence[str]) -> None:
        self._observer.note(
            "Each run's output goes to a log beside its folder. The first will show how long they take."
        )

    def _outcome(self, job: Job, status: int) -> str:
        assert isinstance(job, ScriptJob)
        job.mask_log()
        killed = job.machine_failed(status)
        if (fault := fault_of(job.run, status)) is None:
            summary = job.run.summary()
            loss = summary.validation_loss if summary and summary.status == "finished" else None
            return "diverged" if loss is None else f"held-out loss {loss:.5g}"
        set_aside(job.run)
        lines = "".join(f"\n  {line}" for line in job.last_lines())
        message = f"In {job.label}, the script {fault}." + (
            f" Its last lines, from {job.log_path}:{lines}" if lines else ""
        )
        if job.label == next(iter(self._prepared)) and not (killed or self._folder.runs_of(job.label)):
            raise InputError(message)
        if job.label not in self._reported:
            self._reported.add(job.label)
            self._observer.note(message)
        return self._failure(job, fault)
