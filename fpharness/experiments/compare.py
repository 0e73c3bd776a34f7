"""Training a recipe in several modes with paired seeds, each run in a process of its own."""

import time
from dataclasses import dataclass
from pathlib import Path

from fpharness.data.corpus import load_corpus
from fpharness.data.settings import FILE_KEYS
from fpharness.errors import InputError, RunError, StoppedError
from fpharness.experiments.comparison_plan import (
    DEFAULT_MARGIN,
    DEFAULT_MODES,
    DEFAULT_SEEDS,
    PLAN_FILE,
    ComparisonPlan,
    read_plan,
)
from fpharness.experiments.comparison_result import ComparisonResult
from fpharness.experiments.figures import compare_groups
from fpharness.experiments.one_batch import against_fp32
from fpharness.experiments.records import RunRecord
from fpharness.experiments.report import render
from fpharness.experiments.table import to_markdown
from fpharness.kernels.units import check_device
from fpharness.machine.devices import choose_device
from fpharness.machine.launch import start_child, supervise
from fpharness.models.build import build_model
from fpharness.numerics.modes import find_mode
from fpharness.numerics.plans import Plan
from fpharness.observer import Observer
from fpharness.precision.planning import plan_for
from fpharness.recipe.files import changed, keys_of, read_keys, to_toml, validate
from fpharness.run.checkpoints import Checkpoints
from fpharness.run.events import last_update
from fpharness.run.folder import RunFolder, fresh_path, locked
from fpharness.run.translator import require_consent
from fpharness.storage import write_file
from fpharness.training.feed import TrainingData, describe_corpus
from fpharness.training.request import Request, differences, new_recipe
from fpharness.training.session import starting_tokenizer

_PLACES = ("data.dir", *(f"data.{key}" for key in FILE_KEYS))  # the corpus may move, and is checked by its hash
_DIVERGED = 3  # the exit status


@dataclass(frozen=True)
class _Job:
    mode: str
    seed: int
    run: RunFolder

    @property
    def done(self) -> bool:
        return self.run.summary_path.exists()


class Comparison:
    """Building one checks the request. A folder that holds the same comparison is continued, with its options."""

    def __init__(
        self,
        request: Request,
        observer: Observer,
        modes: list[str] | None = None,
        seeds: int | None = None,
        margin: float | None = None,
    ) -> None:
        earlier = read_plan(request.out) if request.out else None
        plan = earlier or ComparisonPlan(
            name=Path(request.name).stem, modes=list(DEFAULT_MODES), seeds=DEFAULT_SEEDS, margin=DEFAULT_MARGIN
        )
        self._observer, self._device = observer, choose_device(request.device or plan.device)
        self.folder = request.out or fresh_path(f"compare-{plan.name}")
        self._recipe_path = self.folder / "recipe" / f"{plan.name}.toml"
        modes = [find_mode(mode.strip()).name for mode in (plan.modes if modes is None else modes)]
        options = {"modes": modes, "seeds": seeds, "margin": margin, "device": str(self._device)}
        self.plan = plan.model_copy(update={key: value for key, value in options.items() if value is not None})
        if len(set(modes)) < max(2, len(modes)):
            raise InputError("--precision needs two or more different modes, as in fp32,fp16.")
        check_device(Plan.parse(modes[0]), self._device)

        stored = validate(read_keys(self._recipe_path)) if earlier else None
        if stored and request.recipe is None:
            require_consent(stored, RunFolder(self.folder), request.trust_code)
            self.recipe = changed(stored, request.changes)
        else:  # a retried batch keeps the modes on the same data
            self.recipe = changed(new_recipe(request), {"precision.on_overflow": "retry"} | request.changes)
        if stored and (found := [text for key, text in differences(stored, self.recipe).items() if key not in _PLACES]):
            raise InputError(
                f"{self.folder} holds another comparison: this one changes {found[0]}. Choose another --out."
            )
        if not stored and self.folder.exists() and (self.folder.is_file() or any(self.folder.glob("[!.]*"))):
            raise InputError(f"{self.folder} is not empty, and holds no comparison. Choose another --out.")
        if not self.recipe.train.evaluate:
            raise InputError("compare needs each run's score, so train.evaluate cannot be false.")
        self.started = self.failed = False
        self._absent: dict[str, str] = {}
        for mode in modes:
            try:
                check_device(changed(self.recipe, {"precision.mode": mode}).precision.plan, self._device)
            except InputError as error:
                if mode == modes[0]:
                    raise
                self._absent[mode] = str(error)

    def run(self) -> ComparisonResult:
        data = self._prepare()
        seeds = range(self.recipe.seed, self.recipe.seed + self.plan.seeds)
        modes = [mode for mode in self.plan.modes if mode not in self._absent]
        jobs = [_Job(mode, seed, RunFolder(self.folder / f"{mode}-seed{seed}")) for seed in seeds for mode in modes]
        with locked(self.folder):
            self._recipe_path.parent.mkdir(exist_ok=True)
            write_file(self._recipe_path, to_toml(keys_of(self.recipe)))
            self.plan.write(self.folder / PLAN_FILE)
            self.started = True
            waiting = [job for job in jobs if not job.done]
            self._observer.note(
                f"{len(jobs)} runs ({', '.join(modes)}; {len(seeds)} seeds) of {data.planned_updates:,} updates each, "
                f"in {self.folder}." + (f" {len(jobs) - len(waiting)} are done already." if waiting != jobs else "")
            )
            began = time.monotonic()
            for index, job in enumerate(waiting):
                outcome = self._train(job, index * data.planned_updates, len(waiting) * data.planned_updates)
                left = (time.monotonic() - began) / (index + 1) * (len(waiting) - index - 1)
                self._observer.note(
                    f"{job.mode}, seed {job.seed}: {outcome}." + (f" About {left / 60:.1f} min left." if left else "")
                )
            self._observer.progress("Comparing", 1, 1)
            return self._conclude([job for job in jobs if job.done], data)

    def _prepare(self) -> TrainingData:
        """Check the corpus, and put the tokenizer and the token store into the cache, where every run finds them."""
        recipe, observer = self.recipe, self._observer
        corpus = load_corpus(recipe.data, observer)
        if self.plan.corpus not in (None, corpus.hashes()):
            raise InputError(f"The data has changed since {self.folder} began. Choose another --out.")
        self.plan = self.plan.model_copy(update={"corpus": corpus.hashes()})
        describe_corpus(corpus, observer)
        tokenizer = starting_tokenizer(corpus, recipe, observer)
        # A mistake in the model or in a pattern shows here, and not in every run's log.
        plan_for(build_model(recipe.model, len(tokenizer)), recipe.precision.plan)
        return TrainingData(corpus, tokenizer, recipe, observer)

    def _train(self, job: _Job, updates_before: int, total: int) -> str:
        arguments = ["train", "--out", str(job.run.path.absolute()), "--device", str(self._device), "--trust-code"]
        arguments += ["--resume"] if job.run.info_path.exists() else []
        arguments += [str(self._recipe_path.absolute()), "--precision", job.mode, "--seed", str(job.seed)]
        log_path = job.run.path.with_name(f"{job.run.path.name}.log")

        def tick() -> None:
            self._observer.progress(
                "Comparing", min(updates_before + last_update(job.run.events_path), total - 1), total
            )

        with log_path.open("ab") as log:
            child = start_child(arguments, {}, log)
            if signal_number := supervise([child], tick):
                raise StoppedError(signal_number, saved=True)
        if child.returncode == _DIVERGED:
            return "diverged"
        if child.returncode:
            self.failed = True
            self._absent[job.mode] = f"Seed {job.seed} failed with exit status {child.returncode}; see {log_path.name}."
            return f"failed; see {log_path}"
        summary = job.run.summary()
        scores = summary.scores_on(job.run.final_split) if summary else None
        return f"BLEU {scores.bleu:.2f}" if scores else "not scored"

    def _conclude(self, jobs: list[_Job], data: TrainingData) -> ComparisonResult:
        if not jobs:
            raise RunError(f"No run finished. Their logs are in {self.folder}.")
        groups = {mode: [RunRecord(job.run) for job in jobs if job.mode == mode] for mode in self.plan.modes}
        measured = {}
        if sound := [record for record in groups[self.plan.modes[0]] if record.scores]:
            weights, _ = Checkpoints(sound[0].run, self._observer).weights("last", self.recipe)
            scales = {mode: records[0].figures.loss_scale or 1 for mode, records in groups.items() if records}
            measured = against_fp32(self.recipe, data, self._device, weights, scales)
        comparison = compare_groups(groups, self.plan.margin, self.folder, measured, self._absent)
        comparison.write(self.folder / "comparison.json")
        write_file(self.folder / "comparison.md", to_markdown(comparison))
        write_file(self.folder / "report.html", render(comparison, groups))
        return comparison
