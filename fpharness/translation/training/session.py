"""One call of ``train``: check the request, create or resume the run, train, test, and write the summary."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fpharness.errors import DivergenceError, InputError
from fpharness.extras import require
from fpharness.kernels.backends.hardware import check_device
from fpharness.machine import devices
from fpharness.machine.memory import explaining_memory
from fpharness.machine.world import World, joined_world, process_count
from fpharness.observer import SILENT, Observer
from fpharness.optim.adam_state import quantized_share
from fpharness.run.alerts import RECIPE_REMEDIES
from fpharness.run.evidence.files import InputFiles
from fpharness.run.files.evidence import Evidence, InputFile
from fpharness.run.files.folder import RunFolder, fresh_path, locked
from fpharness.run.files.info import RunOrigin
from fpharness.run.files.summary import BeforeTraining, Outcome, PrecisionHistory, Summary
from fpharness.run.journal import Journal
from fpharness.settings import Effect
from fpharness.storage import sha256_of
from fpharness.translation.data.corpus import Corpus, load_corpus
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.recipe.files import changed, differences, effects_of
from fpharness.translation.search.score_warnings import score_warnings
from fpharness.translation.stored.checkpoints import Checkpoints, fitting, weights_sha256
from fpharness.translation.stored.creation import create_run, keep_fingerprints, write_recipe
from fpharness.translation.stored.opening import checkpoint_weights, corpus_of, last_used_recipe
from fpharness.translation.stored.tokenizers import open_tokenizer
from fpharness.translation.training.duration import duration_note
from fpharness.translation.training.evaluation import translate_and_score
from fpharness.translation.training.feed import TrainingData, check_tags, describe_corpus
from fpharness.translation.training.footprint import Sizes, check_memory, describe_needs, how_to_shrink_batches
from fpharness.translation.training.initial_weights import restore_or_begin, score_before_training, starting_point
from fpharness.translation.training.loop import run_loop
from fpharness.translation.training.pretrained.initial_model import InitialModel
from fpharness.translation.training.request import (
    Request,
    check_resumable,
    describe_recipe,
    new_recipe,
    resumed_recipe,
    with_schedule_kept,
)
from fpharness.translation.training.strategies import DataParallel, Sharded
from fpharness.translation.training.tensorboard import TensorBoardLog
from fpharness.translation.training.trainer import Trainer


def _choose_strategy(name: str, world: World) -> DataParallel:
    if world.size == 1 or name == "ddp":
        return DataParallel(world)
    if name == "fsdp":
        return Sharded(world)
    from fpharness.translation.training.pipeline import Pipeline  # slow to import

    return Pipeline(world)


class Session:
    """Trains one run, new or resumed.

    The constructor only checks the request, and writes nothing. ``run`` is set as soon as there is a folder to resume.
    """

    def __init__(self, request: Request, observer: Observer) -> None:
        self._request, self._observer = request, observer
        self.run: RunFolder | None = None
        self._journal = Journal(RECIPE_REMEDIES)
        self._board: TensorBoardLog | None = None
        self._code = InputFiles("*.py")
        self._before_training: BeforeTraining | None = None
        self._trusts_origin = request.trust_code or "train.init_from" in request.changes
        if not request.resume:
            self.recipe = new_recipe(request)
        elif request.out is None:
            raise InputError("--resume needs --out, the folder of the run to continue.")
        else:
            self.recipe = resumed_recipe(request, RunFolder.open(request.out))
        self._device = devices.choose_device(request.device, int(os.environ.get("LOCAL_RANK", 0)))
        check_device(self.recipe.precision.plan, self._device)
        if self.recipe.parallel.strategy == "pipeline" and (processes := process_count()) > 2:
            raise InputError(f"The pipeline has two stages, so it takes 2 processes, not {processes}. Use ddp or fsdp.")
        if self.recipe.train.tensorboard:
            require("train.tensorboard", "tensorboard")
        self._refuse_if_too_large(0)  # this is checked again once the vocabulary is known

    def _refuse_if_too_large(self, vocabulary: int) -> None:
        check_memory(self.recipe, Sizes(self.recipe.model.parameter_count(vocabulary)), self._device)

    def train(self) -> Summary:
        with joined_world(self._device, self.recipe.parallel.timeout) as world, ExitStack() as stack, self._journal:
            self._observer = self._observer if world.leads else SILENT
            if world.size == 1 and (strategy := self.recipe.parallel.strategy) != "ddp":
                self._observer.note(f"With one process, parallel.strategy = {strategy} has no effect.")
            if self._request.resume:
                (run, trainer), initial = self._resume(world, stack), None
            else:
                run, trainer, initial = self._begin(world, stack)
            self.run, checkpoints = run, Checkpoints(run, self._observer)
            world.on_leader(lambda: self._open_log(run, trainer, stack))
            try:
                with explaining_memory(how_to_shrink_batches(self.recipe)):
                    if self._is_scored and self._scores_initial_model(run, world):
                        self._before_training = score_before_training(
                            run, trainer, initial, self._trusts_origin, self._observer
                        )
                    del initial  # this frees a temporary file that is as large as the model
                    if not trainer.finished and (note := duration_note(trainer)):
                        self._observer.note(note)
                    run_loop(trainer, run, self._observer)
            except DivergenceError as error:
                failure = trainer.failure_snapshot()
                world.on_leader(lambda: checkpoints.save(failure, failure=True))
                diverged = Outcome(status="diverged", error=str(error), weights_sha256=None, test=None, val=None)
                self._write_summary(run, trainer, diverged)
                raise
            outcome = self._test(run, trainer)
            scores, before = outcome.scores_on(run.final_split), self._before_training
            self._journal.write_final_alerts(scores, before.validation_loss if before and before.same_tokens else None)
            if self._board and scores:
                self._board.write_scores(scores, trainer.progress.update)
            return self._write_summary(run, trainer, outcome)

    def _open_log(self, run: RunFolder, trainer: Trainer, stack: ExitStack) -> None:
        """Drop whatever an earlier process wrote after the trainer's checkpoint, and log from there."""
        self._journal.open(run)
        Checkpoints(run, self._observer).clear_after(trainer.progress.attempt)
        self._journal.listeners.append(self._observer.event)
        if trainer.progress.update:
            self._observer.note(f"So far, it has trained in {PrecisionHistory(run.events())}.")
        if self.recipe.train.tensorboard:
            self._board = TensorBoardLog(run.tensorboard_path, trainer.progress.update)
            stack.callback(self._board.close)
            self._journal.listeners.append(self._board.write)

    @property
    def _is_scored(self) -> bool:
        return self.recipe.train.evaluate and self.recipe.train.final_test

    def _scores_initial_model(self, run: RunFolder, world: World) -> bool:
        if self.recipe.model.pretrained:
            return True
        # A run from an early release has no copy of its initial weights, and must resume without one.
        kept = run.initial_path, run.before_training_path
        return bool(self.recipe.train.init_from) and world.on_leader(lambda: any(path.exists() for path in kept))

    def _build(self, data: TrainingData, world: World) -> Trainer:
        """Build the trainer, with random weights, and say how much memory and disk the run will need."""
        recipe = self.recipe
        self._refuse_if_too_large(data.tokenizer.vocabulary.size)
        with explaining_memory(f"The model is too large. {recipe.model.how_to_shrink}"):
            trainer = Trainer(recipe, data, _choose_strategy(recipe.parallel.strategy, world), self._journal)
        sizes, folder = trainer.sizes, self._request.out or Path()
        if self._request.resume and not recipe.train.lora:  # a resumed run cannot switch to LoRA, so do not suggest it
            sizes = replace(sizes, per_rank=0)
        for note in describe_needs(recipe, sizes, self._device, world.size, folder):
            self._observer.note(note)
        return trainer

    def _try_largest_batch(self, trainer: Trainer) -> None:
        with explaining_memory(f"The largest batch does not fit. {how_to_shrink_batches(self.recipe)}"):
            trainer.try_largest_batch()

    def _begin(self, world: World, stack: ExitStack) -> tuple[RunFolder, Trainer, InitialModel | None]:
        request, recipe, observer = self._request, self.recipe, self._observer
        if request.out is not None:
            world.on_leader(RunFolder(request.out).refuse_if_taken)
        describe_recipe(request, recipe, observer)
        corpus = load_corpus(recipe.data, observer)
        describe_corpus(corpus, observer)
        check_tags(corpus, recipe, observer)
        if recipe.validation.metric == "bleu":  # BLEU chooses the best weights, so warn now and not at the end
            for warning in score_warnings([], [target for _, target in corpus.val], recipe.score):
                observer.note(f"Warning about validation: {warning}")
        tokenizer, initial = starting_point(corpus, recipe, observer)
        trainer = self._build(TrainingData(corpus, tokenizer, recipe, observer), world)
        if initial is not None:
            with fitting(Path(str(recipe.train.init_from or recipe.model.pretrained))):
                trainer.start_from(initial.weights_for(tokenizer))
        self._try_largest_batch(trainer)
        run = RunFolder(world.on_leader(lambda: self._create(corpus, tokenizer, initial, stack)))
        observer.note(f"The run folder is {run.path}")
        return run, trainer, initial

    def _create(self, corpus: Corpus, tokenizer: BaseTokenizer, initial: InitialModel | None, stack: ExitStack) -> Path:
        name = Path(self._request.name).stem
        label = Path(self.recipe.model.pretrained or name).name.replace(".", "_")
        run = RunFolder(self._request.out or fresh_path(f"{label}-{self.recipe.precision.plan.mode.name}"))
        stack.enter_context(locked(run.path))
        downloads = [
            d.model_dump() | {"sha256": corpus.locator.hashes.get(d.name, d.sha256)} for d in self.recipe.data.downloads
        ]
        recipe = changed(self.recipe, {"data.downloads": downloads})
        origin = RunOrigin(name=name, corpus=corpus.hashes(), base_recipe=self._request.base_text())
        create_run(run, recipe, origin, corpus, tokenizer, initial)
        return run.path

    def _resume(self, world: World, stack: ExitStack) -> tuple[RunFolder, Trainer]:
        run, observer = RunFolder.open(str(self._request.out)), self._observer
        world.on_leader(lambda: stack.enter_context(locked(run.path)))
        stored, corpus = last_used_recipe(run), corpus_of(run, self.recipe.data, observer)
        data = TrainingData(corpus, open_tokenizer(run, stored), self.recipe, observer)
        snapshot = next(Checkpoints(run, observer, lazy=True).good(), None)
        finished = (summary := run.summary()) is not None and summary.status == "finished"
        check_resumable(run, snapshot, finished)
        self.recipe = with_schedule_kept(stored, self.recipe, len(data.train), finished)
        trainer = self._build(data, world)
        with fitting(run.path):
            restore_or_begin(trainer, run, snapshot, self._trusts_origin, observer)
        if snapshot is not None:
            observer.note(f"Resuming {run.path} from its last good checkpoint, at update {snapshot.progress.update}.")
        else:
            observer.note(f"Resuming {run.path} from the start, because it has no good checkpoint.")
        self._try_largest_batch(trainer)
        changes = differences(stored, self.recipe)
        if trainer.finished:
            stop = "validation.patience" if trainer.out_of_patience else "train.max_updates or train.epochs"
            left = f"{run.path} has no updates left to make. For more, raise {stop}."
            if idle := [text for key, text in changes.items() if key.startswith(("precision.", "optimizer."))]:
                raise InputError(f"{left} Without more updates, changing {idle[0]} would do nothing.")
            observer.note(left)
        if changes:
            observer.note(f"Changed {'; '.join(changes.values())}.")
            if "precision.init_scale" in changes and trainer.plan.scaled:
                trainer.wrapper.loss_scale = self.recipe.precision.init_scale
        if any(Effect.SCORING in effects_of(key) for key in changes):
            world.on_leader(lambda: run.before_training_path.unlink(missing_ok=True))
        world.on_leader(lambda: write_recipe(run, self.recipe, run.info()))
        world.on_leader(lambda: keep_fingerprints(run, corpus))
        return run, trainer

    def _test(self, run: RunFolder, trainer: Trainer) -> Outcome:
        sha256 = weights_sha256(trainer.weights())
        if not self._is_scored:
            return Outcome(status="finished", weights_sha256=sha256, test=None, val=None)
        world, corpus = trainer.strategy.world, trainer.data.corpus
        weights, which = world.on_leader(lambda: checkpoint_weights(run, None, self.recipe, self._observer))
        engine = trainer.engine_for(weights)
        hypotheses, scores = translate_and_score(trainer, engine, corpus.test or corpus.val, self._observer)
        world.on_leader(lambda: run.write_text(run.final_split, "hyp", hypotheses))
        test, val = (scores, None) if run.final_split == "test" else (None, scores)
        return Outcome(status="finished", weights_sha256=sha256, test=test, val=val, scored_weights=which)

    def _evidence(self, run: RunFolder, trainer: Trainer) -> Evidence:
        """Return the run's evidence. It hashes the model code and the initial weights, which the recipe omits."""
        self._code.collect(before_training=True)
        files, origin = self._code.described(), self.recipe.train.init_from or self.recipe.model.pretrained
        for state in run.initial_path.glob("checkpoints/*/state.json"):  # this file holds the hash of the weights
            files[str(origin)] = InputFile(sha256=sha256_of(state), modified=0, before_training=True, changed=False)
        coverage = trainer.coverage
        if earlier := PrecisionHistory(run.events()).changed_by_resume:  # those updates did not follow this plan
            coverage = coverage.scaled(1 - earlier / trainer.progress.update)
        return Evidence(coverage=coverage, quantized_moments=quantized_share([trainer.optimizer]), files=files)

    def _write_summary(self, run: RunFolder, trainer: Trainer, outcome: Outcome) -> Summary:
        def write() -> Summary:
            self._evidence(run, trainer).write(run.evidence_path)
            return self._journal.write_summary(
                trainer.device,
                trainer.strategy.world.size,
                ("sentencepiece", "sacrebleu"),
                **outcome.model_dump(exclude_unset=True),
                recipe=run.info().name,
                precision=self.recipe.precision.plan.mode.name,
                seed=self.recipe.seed,
                parameters=trainer.parameter_count,
                peak_memory_bytes=trainer.progress.peak_memory_bytes,
                **({"before_training": self._before_training} if self._before_training else {}),
            )

        return trainer.strategy.world.on_leader(write)
