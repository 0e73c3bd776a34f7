"""Training a recipe in several arms with paired seeds, and concluding from their runs."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from fpharness.analysis import limits
from fpharness.analysis.comparison_folder import ComparisonFolder
from fpharness.analysis.comparison_plan import ComparisonPlan
from fpharness.analysis.comparison_result import ComparisonResult
from fpharness.analysis.metrics import Evidence, compare_groups
from fpharness.analysis.pairing import changes_from, explain_unpaired, why_unpaired
from fpharness.analysis.report.page import render
from fpharness.analysis.report.table import to_markdown
from fpharness.data.settings import FILE_KEYS
from fpharness.errors import InputError, RunError
from fpharness.experiments.compare.arms import Arm, choose_arms, with_arms
from fpharness.experiments.compare.estimate import expected_cost
from fpharness.experiments.compare.jobs import Job, Pool
from fpharness.experiments.compare.one_batch import measure_arms
from fpharness.experiments.compare.preparation import Prepared, as_it_will_run, prepare
from fpharness.experiments.compare.provenance import provenance_of
from fpharness.experiments.compare.rescoring import Rescorer
from fpharness.experiments.records import comparison_recipe, record_of, setup_of
from fpharness.kernels.backends.hardware import check_device
from fpharness.machine.devices import choose_device
from fpharness.observer import Observer
from fpharness.recipe.files import MASKS, changed, differences, keys_of, to_toml
from fpharness.recipe.schema import Recipe
from fpharness.run.folder import RunFolder, fresh_path, locked
from fpharness.storage import write_file
from fpharness.training.forecast import rough_time
from fpharness.training.request import Request, new_recipe, note_unused_keys
from fpharness.training.stored.opening import recipe_of
from fpharness.training.stored.trust import Consent, check_model_size, home_of, needs_trust

_PLACES = ("data.dir", *(f"data.{key}" for key in FILE_KEYS))  # the corpus may move, and is checked by its hash
_DIVERGED = 3  # the exit status


class Comparison:
    """Building one checks the request. A folder that holds the same comparison is continued, with its options."""

    def __init__(
        self,
        request: Request,
        observer: Observer,
        modes: list[str] | None = None,
        seeds: int | None = None,
        margin: float | None = None,
        loss_margin: float | None = None,
        jobs: int = 1,
        nproc: int | None = None,
    ) -> None:
        name = Path(request.name).stem
        self._folder = ComparisonFolder(request.out or fresh_path(f"compare-{name}"))
        self._observer, self._jobs = observer, limits.check_count("--jobs", jobs, limits.MOST_JOBS)
        earlier = self._folder.plan()
        plan = earlier or ComparisonPlan(
            name=name,
            modes=list(limits.DEFAULT_MODES),
            seeds=limits.DEFAULT_SEEDS,
            margin=limits.DEFAULT_MARGIN,
            loss_margin=limits.DEFAULT_LOSS_MARGIN,
        )
        self._arms = choose_arms(modes, plan, self._folder)
        asked = request.device or plan.device
        self._device = choose_device(asked)
        device = str(self._device) if ":" in (asked or "") else self._device.type  # plain cuda may use every GPU
        options = {"seeds": seeds, "margin": margin, "loss_margin": loss_margin, "nproc": nproc, "device": device}
        self.plan = with_arms(plan, self._arms).model_copy(update={k: v for k, v in options.items() if v is not None})
        self.plan.check()
        choose_device(device, self.plan.nproc - 1)

        self.recipe = self._base_recipe(request, earlier)
        self._check_consent(request, earlier is not None)
        note_unused_keys(request, self.recipe, observer)
        self._recipes = {arm.label: as_it_will_run(arm, self.recipe) for arm in self._arms}
        self.started = self.failed = False
        self._absent: dict[str, str] = {}
        for label, recipe in self._recipes.items():
            if recipe.parallel.strategy == "pipeline" and self.plan.nproc > 2:
                raise InputError(f"The pipeline has two stages, so it takes 2 processes, not {self.plan.nproc}.")
            try:
                check_device(recipe.precision.plan, self._device)
            except InputError as error:
                if label == self.plan.modes[0]:
                    raise
                self._absent[label] = str(error)

    @property
    def folder(self) -> Path:
        return self._folder.path

    @property
    def needs_trust(self) -> bool:
        """Whether going on from the folder alone takes ``--trust-code``."""
        return any(map(needs_trust, self._recipes.values()))

    def _base_recipe(self, request: Request, earlier: ComparisonPlan | None) -> Recipe:
        stored = comparison_recipe(self._folder, earlier) if earlier else None
        if stored and request.recipe is None:
            recipe = changed(stored, request.changes)
        else:  # a retried batch keeps the arms on the same data
            kept = {MASKS: stored.train.dropout_masks} if stored else {}
            recipe = changed(new_recipe(request), {"precision.on_overflow": "retry"} | kept | request.changes)
        if not stored:
            self._folder.refuse_if_taken(self.plan.name, to_toml(keys_of(recipe)))
        elif found := [text for key, text in differences(stored, recipe).items() if key not in _PLACES]:
            raise InputError(
                f"{self.folder} holds another comparison: this one changes {found[0]}. Choose another --out. "
                "To go on with that one, give its folder and no recipe."
            )
        return recipe

    def _check_consent(self, request: Request, continued: bool) -> None:
        """After this, the runs may use every model class and file that their recipes name."""
        named = [request.changes if continued and request.recipe is None else keys_of(self.recipe)]
        named += [arm.keys for arm in self._arms if arm.file and not home_of(arm.file)]
        consent, home = Consent(request.trust_code, self.folder, named), RunFolder(self.folder)
        check_model_size(self.recipe, self._folder.run(self.plan.modes[0], self.recipe.seed))
        for arm in self._arms:
            consent.require_for_training(arm.applied_to(self.recipe), (arm.file and home_of(arm.file)) or home)
            for run in self._folder.runs_of(arm.label):
                recipe, done = recipe_of(RunFolder.open(run.path)), run.summary_path.exists()
                (consent.require_for_model if done else consent.require_for_training)(recipe, run)

    def run(self) -> ComparisonResult:
        arms = [arm for arm in self._arms if arm.label not in self._absent]
        prepared = prepare(arms, self._recipes, self.plan, self._folder, self._observer)
        baseline = prepared[arms[0].label]
        self.plan = self.plan.model_copy(update={"corpus": self.plan.corpus or baseline.data.corpus.hashes()})
        self._describe_arms(arms, prepared)
        seeds = range(self.recipe.seed, self.recipe.seed + self.plan.seeds)
        jobs = [self._job(label, seed, own) for seed in seeds for label, own in prepared.items()]
        with locked(self.folder):
            self._write_recipe(self._folder.recipe_path(self.plan.name), self.recipe)
            self.plan.write(self._folder.plan_path)
            for label, own in prepared.items():
                self._write_recipe(self._folder.arm_recipe_path(self.plan.name, label), own.recipe)
            self.started = True
            waiting = [job for job in jobs if not job.done]
            lengths = " or ".join(f"{n:,}" for n in sorted({job.updates for job in jobs}))
            self._observer.note(
                f"{len(jobs)} runs ({', '.join(prepared)}; {len(seeds)} seed{'s' * (len(seeds) > 1)}) "
                f"of {lengths} updates each, "
                f"in {self.folder}." + (f" {len(jobs) - len(waiting)} are done already." if waiting != jobs else "")
            )
            if waiting:
                self._train(waiting, baseline)
            return self._conclude([job for job in jobs if job.done], prepared)

    def _describe_arms(self, arms: Sequence[Arm], prepared: dict[str, Prepared]) -> None:
        first, *others = (prepared[arm.label] for arm in arms)
        for arm, own in zip(arms[1:], others, strict=True):
            same_pairs = own.data.corpus.train.sha256 == first.data.corpus.train.sha256
            if cause := why_unpaired(setup_of(first.recipe), setup_of(own.recipe), same_pairs):
                self._observer.note(f"{arm.label}: {explain_unpaired(cause)}")
            elif not changes_from(setup_of(first.recipe), setup_of(own.recipe)):
                self._observer.note(f"{arm.label} has the baseline's settings, so it will only repeat its runs.")

    @staticmethod
    def _write_recipe(path: Path, recipe: Recipe) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, to_toml(keys_of(recipe)))

    def _job(self, label: str, seed: int, own: Prepared) -> Job:
        arguments = [str(self._folder.arm_recipe_path(self.plan.name, label).absolute()), "--seed", str(seed)]
        arguments += ["--set", f"model.dropout={own.recipe.model.dropout}"]  # else init_from would bring its own
        arguments += ["--trust-code"] * self.needs_trust
        return Job(label, seed, self._folder.run(label, seed), arguments, own.data.planned_updates)

    def _train(self, jobs: Sequence[Job], baseline: Prepared) -> None:
        pool = Pool(self._folder, str(self.plan.device), self._jobs, self.plan.nproc, self._observer)
        devices = len({*pool.places[: len(jobs)]}) * (self.plan.nproc if self._device.type == "cuda" else 1)
        self._observer.note(expected_cost(baseline.recipe, baseline.data, self._device, jobs, devices))
        torch.cuda.empty_cache()
        began, at_once, left = time.monotonic(), len(pool.places), len(jobs)

        def ended(job: Job, status: int) -> None:
            nonlocal left
            left -= 1
            rounds_done, rounds_left = -(-(len(jobs) - left) // at_once), left // at_once
            seconds = (time.monotonic() - began) / rounds_done * rounds_left
            remainder = f" About {rough_time(seconds)} left." if seconds else ""
            self._observer.note(f"{job.label}, seed {job.seed}: {self._outcome(job, status)}.{remainder}")

        pool.train(jobs, ended)

    def _outcome(self, job: Job, status: int) -> str:
        if status == _DIVERGED:
            return "diverged"
        if status:
            self.failed = True
            self._absent[job.label] = f"Seed {job.seed} failed with exit status {status}; see {job.log_path.name}."
            return f"failed; see {job.log_path}"
        summary = job.run.summary()
        scores = summary.scores_on(job.run.final_split) if summary else None
        before = summary and summary.before_training and summary.before_training.scores
        start = f", from {before.bleu:.2f} before training" if before else ""
        return f"BLEU {scores.bleu:.2f}{start}" if scores else "not scored"

    def _conclude(self, jobs: Sequence[Job], prepared: dict[str, Prepared]) -> ComparisonResult:
        if not jobs:
            raise RunError(f"No run finished. Their logs are in {self.folder}.")
        groups = {label: [record_of(job.run) for job in jobs if job.label == label] for label in self.plan.modes}
        rescorer = Rescorer(groups, self._folder, self._observer)
        rescorer.rescore({label: own.data for label, own in prepared.items()}, self._device)
        evidence = Evidence(
            groups,
            self.plan.margin,
            self.plan.loss_margin,
            self._folder.sharing(),
            self._folder,
            rescorer.in_store,
            measure_arms(groups, prepared, self._device, self._observer),
            self._absent,
        )
        comparison = compare_groups(evidence)
        comparison.write(self._folder.result_path)
        write_file(self._folder.table_path, to_markdown(comparison))
        write_file(self._folder.report_path, render(comparison, evidence, provenance_of(evidence)))
        return comparison
