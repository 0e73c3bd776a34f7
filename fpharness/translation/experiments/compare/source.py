"""The jobs of a recipe's comparison: ``fpharness train``, run once for each arm and seed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fpharness.compare.arms import Arm, protect_baseline
from fpharness.compare.draft import Draft, Options, draft_comparison
from fpharness.compare.folder import ComparisonFolder, home_of
from fpharness.compare.jobs import Job
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.results.pairing import changes_from, explain_unpaired, why_unpaired
from fpharness.compare.results.records import baseline_of
from fpharness.errors import InputError
from fpharness.kernels.backends.hardware import check_device
from fpharness.keys import Keys, to_toml
from fpharness.machine.devices import choose_device
from fpharness.observer import SILENT, Observer
from fpharness.run.files.folder import RunFolder, fresh_path
from fpharness.storage import write_file
from fpharness.translation.experiments.compare.job import TrainingJob, expected_cost
from fpharness.translation.experiments.compare.one_batch import measure_arms
from fpharness.translation.experiments.compare.preparation import (
    Prepared,
    apply_arm,
    keys_for_length,
    prepare_arms,
    recipe_for_arm,
)
from fpharness.translation.experiments.compare.rescoring import Rescorer, measure_format_costs
from fpharness.translation.experiments.records import COMPARE_DEFAULTS, READER, comparison_recipe, setup_of
from fpharness.translation.recipe.files import (
    CORPUS_PATH_KEYS,
    DECAY,
    MASKS,
    anchor_paths,
    changed,
    differences,
    keys_of,
    note_on_lost_decay,
    override,
    parse_assignments,
)
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import recipe_of
from fpharness.translation.stored.trust import Consent, check_model_size, needs_trust
from fpharness.translation.training.request import Request, describe_recipe, new_recipe


class RecipeSource:
    """A ``JobSource``. If ``request.out`` holds a comparison of the same recipe, it continues that one."""

    reader = READER

    def __init__(self, request: Request, options: Options, observer: Observer) -> None:
        self._request, self._observer = request, observer
        name = Path(request.name).stem
        self._folder = ComparisonFolder(request.out or fresh_path(f"compare-{name}"))
        draft = draft_comparison(name, self._folder, self._folder.plan(), options, anchor_paths)

        asked = request.device or draft.plan.device
        self._device = choose_device(asked)
        device = str(self._device) if ":" in (asked or "") else self._device.type  # plain cuda may use every GPU
        choose_device(device, draft.plan.nproc - 1)  # raises if there are too few GPUs for --nproc

        self._recipe = _shared_recipe(request, draft)
        describe_recipe(request, self._recipe, observer)
        self.draft = replace(draft, plan=draft.plan.model_copy(update={"device": device}), first_seed=self._recipe.seed)
        self.needs_trust = False
        self._corpus_hashes = draft.plan.corpus
        self._prepared: dict[str, Prepared] = {}

    def prepare(self, arms: Sequence[Arm]) -> dict[str, str]:
        shared = keys_of(self._recipe)
        arms = [protect_baseline(self._with_swept_key(arm), self.draft.arms[0], shared) for arm in arms]
        arms = [*map(self._with_stored_decay, arms)]
        self._check_trust(arms)
        recipes = {arm.label: recipe_for_arm(arm, self._recipe) for arm in arms}
        self.needs_trust = any(map(needs_trust, recipes.values()))
        unsupported = self._check_machine(recipes)
        arms = [arm for arm in arms if arm.label not in unsupported]
        plan = self.draft.plan.model_copy(update={"corpus": self._corpus_hashes})
        observer = SILENT if self._prepared else self._observer  # the corpus has been described already
        for arm in arms:
            if note := note_on_lost_decay(shared, arm.keys):
                observer.note(f"{arm.label}: {note}")
        self._prepared = prepare_arms(arms, recipes, plan, self._folder, observer)
        self._corpus_hashes = self._corpus_hashes or self._prepared[arms[0].label].data.corpus.hashes()
        if not any(arm.updates for arm in arms):
            self._note_unpaired_arms()
        return unsupported

    def save(self, plan: ComparisonPlan) -> None:
        _write_recipe(self._folder.recipe_path(plan.name), self._recipe)
        plan.model_copy(update={"corpus": self._corpus_hashes}).write(self._folder.plan_path)
        for label, arm in self._prepared.items():
            _write_recipe(self._folder.arm_recipe_path(plan.name, label), arm.recipe)

    def job(self, label: str, seed: int, run: RunFolder, loss_only: bool) -> Job:
        arm, plan = self._prepared[label], self.draft.plan
        arguments = [str(self._folder.arm_recipe_path(plan.name, label).absolute()), "--seed", str(seed)]
        arguments += ["--set", f"model.dropout={arm.recipe.model.dropout}"]  # or train.init_from would replace it
        arguments += ["--nproc", str(plan.nproc)]
        if self.needs_trust:
            arguments.append("--trust-code")
        if loss_only or label not in plan.modes:
            arguments += ["--set", "train.final_test=false"]
        trunk = self._folder.run(arm.trunk, seed) if arm.trunk else None
        return TrainingJob(label, seed, run, arm.data.planned_updates, arguments, not loss_only, trunk)

    def estimate(self, jobs: Sequence[Job], devices: Sequence[str]) -> str:
        baseline = next(iter(self._prepared.values()))
        in_use = len(set(devices[: len(jobs)])) * (self.draft.plan.nproc if self._device.type == "cuda" else 1)
        sentence = expected_cost(baseline.recipe, baseline.data, self._device, jobs, in_use)
        torch.cuda.empty_cache()  # the jobs need the memory that the estimate used
        return sentence

    def measure(self, compared: ComparedRuns) -> ComparedRuns:
        arms = {label: arm for label, arm in self._prepared.items() if label in compared.groups}
        rescorer = Rescorer(compared.groups, self._folder, self._observer)
        rescorer.rescore({label: arm.data for label, arm in arms.items()}, self._device)
        measure_format_costs(baseline_of(compared.groups), arms, self._folder, self._device)
        measured = measure_arms(compared.groups, arms, self._device, self._observer)
        return replace(compared, in_store=rescorer.scorable_updates, measured=measured)

    def _with_swept_key(self, arm: Arm) -> Arm:
        if (sweep := self.draft.plan.sweep) is None:
            return arm
        swept = anchor_paths(parse_assignments([f"{sweep.key}={arm.swept_value}"]), Path())
        return replace(arm, keys=override(arm.keys, swept))

    def _with_stored_decay(self, arm: Arm) -> Arm:
        """Give an arm the weight decay of its stored runs, because an earlier release had a different default."""
        if "optimizer.name" not in arm.keys or not (begun := self._folder.runs_of(arm.label)):
            return arm
        return replace(arm, keys={DECAY: recipe_of(RunFolder.open(begun[0].path)).optimizer.weight_decay} | arm.keys)

    def _check_trust(self, arms: Sequence[Arm]) -> None:
        """Raise unless the user has named or trusted every model class and file in the arms and in the stored runs."""
        request, draft, folder = self._request, self.draft, self._folder
        recipe_is_stored = draft.stored and request.recipe is None
        named = [request.changes if recipe_is_stored else keys_of(self._recipe)]
        named += [arm.keys for arm in draft.arms if arm.is_users_own_file]
        consent = Consent(request.trust_code, folder.path, named)
        check_model_size(self._recipe, folder.run(draft.plan.modes[0], draft.first_seed))
        for arm in arms:
            home = home_of(arm.file) if arm.file else None
            consent.require_for_training(apply_arm(arm, self._recipe), home or RunFolder(folder.path))
            for run in folder.runs_of(arm.label):
                require = consent.require_for_model if run.summary_path.exists() else consent.require_for_training
                require(recipe_of(RunFolder.open(run.path)), run)

    def _check_machine(self, recipes: dict[str, Recipe]) -> dict[str, str]:
        """Return the reason for each arm that this machine cannot run. Raise if that includes the baseline."""
        unsupported, nproc = {}, self.draft.plan.nproc
        for index, (label, recipe) in enumerate(recipes.items()):
            if recipe.parallel.strategy == "pipeline" and nproc > 2:
                raise InputError(f"The pipeline has two stages, so it takes 2 processes, not {nproc}.")
            try:
                check_device(recipe.precision.plan, self._device)
            except InputError as error:
                if index == 0:
                    raise
                unsupported[label] = str(error)
        return unsupported

    def _note_unpaired_arms(self) -> None:
        (_, baseline), *others = self._prepared.items()
        for label, arm in others:
            setups = setup_of(baseline.recipe), setup_of(arm.recipe)
            same_training_data = arm.data.corpus.train.sha256 == baseline.data.corpus.train.sha256
            if cause := why_unpaired(*setups, same_training_data):
                self._observer.note(f"{label}: {explain_unpaired(cause)}")
            elif not changes_from(*setups):
                self._observer.note(f"{label} has the baseline's settings, so it will only repeat its runs.")


def _shared_recipe(request: Request, draft: Draft) -> Recipe:
    """Return the recipe that all arms start from. Raise unless the folder is empty or compares that same recipe."""

    def as_asked(recipe: Recipe, defaults: Keys) -> Recipe:
        if (updates := draft.options.updates) is None:
            return changed(recipe, defaults | request.changes)
        if any(request.changes.get(f"train.{key}") for key in ("epochs", "max_updates")):
            raise InputError("--updates sets the length of the runs. Leave out --epochs and train.max_updates.")
        return changed(recipe, defaults | keys_for_length(recipe, updates) | request.changes)

    # A recipe that the user names keeps its own optimizer and batch settings, even with train.init_from. Otherwise,
    # train.init_from replaces those settings with the defaults for fine-tuning.
    named = request.recipe is not None
    if draft.stored is None:
        recipe = as_asked(new_recipe(request, keep_training=named), COMPARE_DEFAULTS)
        draft.folder.refuse_if_taken(draft.plan.name, to_toml(keys_of(recipe)))
        return recipe
    stored = comparison_recipe(draft.folder, draft.stored)
    if not named:
        recipe = as_asked(stored, {})
    else:
        recipe = as_asked(
            new_recipe(request, keep_training=True), COMPARE_DEFAULTS | {MASKS: stored.train.dropout_masks}
        )
    for key, change in differences(stored, recipe).items():
        if key not in CORPUS_PATH_KEYS:  # the corpus may have moved, and its hashes are checked later
            raise InputError(
                f"{draft.folder.path} holds another comparison: this one changes {change}. Choose another --out. "
                "To continue that one, give its folder and no recipe."
            )
    return recipe


def _write_recipe(path: Path, recipe: Recipe) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, to_toml(keys_of(recipe)))
