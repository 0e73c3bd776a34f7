"""A comparison whose runs are our trainer's, from one recipe."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fpharness.compare.arms import Arm, sparing_the_baseline, with_value
from fpharness.compare.comparison import Comparison, Options
from fpharness.compare.jobs import Job, TrainingJob
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.results.pairing import changes_from, explain_unpaired, why_unpaired
from fpharness.compare.results.records import Groups
from fpharness.compare.verdicts.held_out import last_loss
from fpharness.errors import InputError
from fpharness.kernels.backends.hardware import check_device
from fpharness.machine.devices import choose_device
from fpharness.observer import Observer
from fpharness.run.files.folder import RunFolder
from fpharness.storage import remove, write_file
from fpharness.translation.data.settings import FILE_KEYS
from fpharness.translation.experiments.compare.estimate import expected_cost
from fpharness.translation.experiments.compare.one_batch import measure_arms
from fpharness.translation.experiments.compare.preparation import Prepared, as_it_will_run, prepare
from fpharness.translation.experiments.compare.rescoring import Rescorer
from fpharness.translation.experiments.records import comparison_recipe, record_of, setup_of
from fpharness.translation.recipe.files import MASKS, changed, differences, keys_of, to_toml
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import recipe_of
from fpharness.translation.stored.trust import Consent, check_model_size, home_of, needs_trust
from fpharness.translation.training.request import Request, new_recipe, note_unused_keys

_PLACES = ("data.dir", *(f"data.{key}" for key in FILE_KEYS))  # the corpus may move, and is checked by its hash
_DIVERGED = 3  # the exit status


class RecipeComparison(Comparison):
    def __init__(self, request: Request, options: Options, observer: Observer) -> None:
        super().__init__(Path(request.name).stem, request.out, options, observer)
        earlier, plan = self._earlier, self.plan
        asked = request.device or plan.device
        self._device = choose_device(asked)
        device = str(self._device) if ":" in (asked or "") else self._device.type  # plain cuda may use every GPU
        self.plan = plan.model_copy(update={"device": device})
        choose_device(device, self.plan.nproc - 1)

        self.recipe = self._base_recipe(request, earlier)
        self._request, self._first_seed = request, self.recipe.seed
        note_unused_keys(request, self.recipe, observer)
        self._recipes: dict[str, Recipe] = {}
        self._prepared: dict[str, Prepared] = {}

    @property
    def needs_trust(self) -> bool:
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

    def _check_trust(self, arms: Sequence[Arm]) -> None:
        """After this, the runs may use every model class and file that their recipes name."""
        request = self._request
        named = [request.changes if self._earlier and request.recipe is None else keys_of(self.recipe)]
        named += [arm.keys for arm in self._arms if arm.file and not home_of(arm.file)]
        consent, home = Consent(request.trust_code, self.folder, named), RunFolder(self.folder)
        check_model_size(self.recipe, self._folder.run(self.plan.modes[0], self.recipe.seed))
        for arm in arms:
            consent.require_for_training(arm.applied_to(self.recipe), (arm.file and home_of(arm.file)) or home)
            for run in self._folder.runs_of(arm.label):
                recipe, done = recipe_of(RunFolder.open(run.path)), run.summary_path.exists()
                (consent.require_for_model if done else consent.require_for_training)(recipe, run)

    def _check_machine(self, label: str, recipe: Recipe, is_baseline: bool) -> None:
        if recipe.parallel.strategy == "pipeline" and self.plan.nproc > 2:
            raise InputError(f"The pipeline has two stages, so it takes 2 processes, not {self.plan.nproc}.")
        try:
            check_device(recipe.precision.plan, self._device)
        except InputError as error:
            if is_baseline:
                raise
            self._unfit.add(label)
            self._absent[label] = str(error)

    def _prepare(self, arms: Sequence[Arm]) -> None:
        shared = keys_of(self.recipe)
        arms = [sparing_the_baseline(with_value(arm, self.plan.sweep), self._arms[0], shared) for arm in arms]
        self._check_trust(arms)
        self._recipes = {arm.label: as_it_will_run(arm, self.recipe) for arm in arms}
        for label, recipe in self._recipes.items():
            self._check_machine(label, recipe, is_baseline=label == arms[0].label)
        arms = [arm for arm in arms if arm.label not in self._unfit]
        self._prepared = prepare(arms, self._recipes, self.plan, self._folder, self._observer)
        corpus = self._prepared[arms[0].label].data.corpus
        self.plan = self.plan.model_copy(update={"corpus": self.plan.corpus or corpus.hashes()})
        self._describe_arms(arms, self._prepared)

    def _write_plan(self) -> None:
        self._write_recipe(self._folder.recipe_path(self.plan.name), self.recipe)
        super()._write_plan()
        for label, own in self._prepared.items():
            self._write_recipe(self._folder.arm_recipe_path(self.plan.name, label), own.recipe)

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

    def _job(self, label: str, seed: int, loss_only: bool) -> Job:
        own = self._prepared[label]
        arguments = [str(self._folder.arm_recipe_path(self.plan.name, label).absolute()), "--seed", str(seed)]
        arguments += ["--set", f"model.dropout={own.recipe.model.dropout}"]  # else init_from would bring its own
        arguments += ["--nproc", str(self.plan.nproc), *["--trust-code"] * self.needs_trust]
        arguments += ["--set", "train.final_test=false"] if loss_only else []
        return TrainingJob(
            label, seed, self._folder.run(label, seed), own.data.planned_updates, arguments, not loss_only
        )

    def _forecast(self, jobs: Sequence[Job], places: Sequence[str]) -> None:
        baseline = next(iter(self._prepared.values()))
        devices = len({*places[: len(jobs)]}) * (self.plan.nproc if self._device.type == "cuda" else 1)
        self._observer.note(expected_cost(baseline.recipe, baseline.data, self._device, jobs, devices))
        torch.cuda.empty_cache()

    def _outcome(self, job: Job, status: int) -> str:
        if isinstance(job, TrainingJob) and not job.keeps_weights and not status:
            remove(job.run.checkpoints_path)
            return f"held-out loss {last_loss(record_of(job.run)):.4f}"
        if status == _DIVERGED:
            return "diverged"
        if status:
            return self._failure(job, f"failed with exit status {status}")
        summary = job.run.summary()
        scores = summary.scores_on(job.run.final_split) if summary else None
        before = summary and summary.before_training and summary.before_training.scores
        start = f", from {before.bleu:.2f} before training" if before else ""
        return f"BLEU {scores.bleu:.2f}{start}" if scores else "not scored"

    def _compared_runs(self, groups: Groups) -> ComparedRuns:
        rescorer = Rescorer(groups, self._folder, self._observer)
        rescorer.rescore({label: own.data for label, own in self._prepared.items()}, self._device)
        measured = measure_arms(groups, self._prepared, self._device, self._observer)
        return replace(super()._compared_runs(groups), in_store=rescorer.in_store, measured=measured)
