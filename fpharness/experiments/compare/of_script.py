"""A comparison whose runs are those of a user's command, which opens a ``Run``."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fpharness.analysis.comparison.folder import ComparisonFolder
from fpharness.analysis.comparison.plan import ScriptPlan
from fpharness.errors import InputError
from fpharness.experiments.compare.arms import Arm, with_value
from fpharness.experiments.compare.comparison import Comparison, Options
from fpharness.experiments.compare.jobs import Job
from fpharness.experiments.compare.of_recipe import RecipeComparison
from fpharness.experiments.compare.script_job import ScriptJob, fault_of
from fpharness.observer import Observer
from fpharness.recipe.files import LAYER, Keys, changed, override, parse_keys, to_toml
from fpharness.recipe.schema import SCALER_KEYS, Recipe
from fpharness.run.folder import RunFolder
from fpharness.run.info import ScriptSettings
from fpharness.storage import sha256_of
from fpharness.training.request import Request

_KEYS = {
    "train.nudge",
    "optimizer.moments",
    *(f"precision.{name}" for name in ("mode", "layers", "target", *SCALER_KEYS)),
}
_SOURCES = (".py", ".sh")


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
            f"{', '.join(SCALER_KEYS)}."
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
        self._script = self._choose_script(request.changes, command)
        self.plan = self.plan.model_copy(update={"script": self._script})
        self._first_seed = self._script.seed
        self._prepared: dict[str, Arm] = {}
        self._reported: set[str] = set()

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
        if stored and self._has_results():
            causes = {"command": "command", "sources": "version of the script", "seed": "--seed", "keys": "--set"}
            if other := [cause for field, cause in causes.items() if getattr(stored, field) != getattr(script, field)]:
                raise InputError(f"{self.folder} has runs with another {other[0]}. Choose another --out.")
        return script

    def _has_results(self) -> bool:
        """Until it has, a command that failed can be mended."""
        runs = (RunFolder.open_any(path.parent) for path in self.folder.glob("*-seed*/summary.json"))
        return any(".unfinished-" not in run.path.name and not fault_of(run) for run in runs)

    @property
    def needs_trust(self) -> bool:
        return True

    def _command_for(self, arm: Arm) -> list[str]:
        sweep, command = self.plan.sweep, self._script.command
        return [word.replace(f"{{{sweep.key}}}", arm.value) for word in command] if sweep and arm.value else command

    def _settings_of(self, arm: Arm, seed: int) -> ScriptSettings:
        sweep = self.plan.sweep
        if sweep and self._command_for(arm) == self._script.command:
            if sweep.key not in _KEYS:
                raise InputError(
                    f"To sweep {sweep.key}, put {{{sweep.key}}} into the command, where its value belongs."
                )
            arm = with_value(arm, sweep)
        with arm.blamed():
            return _settings(override(parse_keys(self._script.keys, self.folder), arm.keys), seed)

    def _prepare(self, arms: Sequence[Arm]) -> None:
        self._prepared = {arm.label: arm for arm in arms}
        for arm in arms:
            self._settings_of(arm, self._first_seed)
        if not self._may_run and self._asks_for_more():
            raise self._untrusted()

    def _asks_for_more(self) -> bool:
        """Before the plan is written, so that a refusal changes nothing."""
        stored = self._earlier
        return not stored or self.plan.seeds > stored.seeds or not set(self.plan.modes) <= set(stored.modes)

    def _job(self, label: str, seed: int, loss_only: bool) -> Job:
        script, arm = self._script, self._prepared[label]
        run, settings = self._folder.run(label, seed), self._settings_of(arm, seed)
        job = ScriptJob(label, seed, run, 0, self._command_for(arm), script.directory, settings)
        if not (job.done or self._may_run):
            raise self._untrusted()
        return job

    def _untrusted(self) -> InputError:
        return InputError(
            f"Going on would run the command that {self.folder} names: {shlex.join(self._script.command)}\n"
            "If you trust it, type it again after --, or add --trust-code."
        )

    def _forecast(self, jobs: Sequence[Job], places: Sequence[str]) -> None:
        self._observer.note(
            "Each run's output goes to a log beside its folder. The first will show how long they take."
        )

    def _outcome(self, job: Job, status: int) -> str:
        assert isinstance(job, ScriptJob)
        if (fault := fault_of(job.run, status)) is None:
            summary = job.run.summary()
            loss = summary.validation_loss if summary and summary.status == "finished" else None
            return "diverged" if loss is None else f"held-out loss {loss:.5g}"
        job.set_aside()
        lines = "".join(f"\n  {line}" for line in job.last_lines())
        message = f"In {job.label}, the script {fault}." + (
            f" Its last lines, from {job.log_path}:{lines}" if lines else ""
        )
        if job.label == next(iter(self._prepared)) and not self._folder.runs_of(job.label):
            raise InputError(message)
        if job.label not in self._reported:
            self._reported.add(job.label)
            self._observer.note(message)
        return self._failure(job, fault)
