"""The training loop: attempt an update, and validate and save when that is due."""

from fpharness.errors import DivergenceError, StoppedError
from fpharness.machine.signals import deferred_signals
from fpharness.observer import Observer
from fpharness.run.files.events import Checkpoint, Step
from fpharness.run.files.example_losses import FOLDER
from fpharness.run.files.folder import RunFolder
from fpharness.translation.stored.checkpoints import Checkpoints
from fpharness.translation.stored.opening import with_base
from fpharness.translation.training.evaluation import sentence_losses, validate
from fpharness.translation.training.trainer import Trainer


def run_loop(trainer: Trainer, run: RunFolder, observer: Observer) -> None:
    """Train to the end. On a stop signal, save a checkpoint and raise ``StoppedError``."""
    recipe, progress, world = trainer.recipe, trainer.progress, trainer.strategy.world
    losses_every = recipe.validation.sentence_losses_every
    with deferred_signals() as stop:
        if not trainer.finished:
            trainer.log_start()
        while not trainer.finished:
            applied = isinstance(trainer.attempt(), Step)

            # After a skip, the current weights may be the cause of the overflow, so validation waits for an update.
            validation_due = (applied and _reached_validation(trainer)) or trainer.finished
            checkpoint_due = applied and progress.update % recipe.train.checkpoint_every == 0
            if applied and progress.update in recipe.train.keep_updates:
                checkpoint_due = True
                progress.kept.append(progress.attempt)
            losses_due = losses_every and (validation_due or (applied and progress.update % losses_every == 0))
            if losses_due and progress.update:
                _save_sentence_losses(trainer, run)
            signal_number = world.highest(stop.signal_number)
            if validation_due or checkpoint_due or signal_number:
                trainer.check_weights()
                if validation_due and recipe.train.evaluate:
                    trainer.journal.write(validate(trainer))
                _save_checkpoint(trainer, run, observer)
                if signal_number := world.highest(stop.signal_number):
                    raise StoppedError(signal_number, saved=True)
    if not progress.update:
        raise DivergenceError(f"All {progress.attempt} batches were skipped, so nothing was learnt")
    if not trainer.reached_planned_length:
        observer.note(
            f"Stopped early, after {progress.update:,} of {trainer.data.planned_updates:,} updates: the validation "
            f"{recipe.validation.metric} did not improve within validation.patience = {recipe.validation.patience}."
        )


def _reached_validation(trainer: Trainer) -> bool:
    """Return True after every ``validation.every`` updates or, without that key, once after each epoch."""
    progress, every = trainer.progress, trainer.recipe.validation.every
    closed, progress.epochs_closed = progress.epochs_closed, int(trainer.epoch)
    return progress.update % every == 0 if every else progress.epochs_closed > closed


def _save_checkpoint(trainer: Trainer, run: RunFolder, observer: Observer) -> None:
    snapshot, recipe, checkpoints = trainer.snapshot(), trainer.recipe, Checkpoints(run, observer)

    def write() -> None:
        trainer.journal.sync()
        path = checkpoints.save(snapshot)
        trainer.journal.write(Checkpoint(path.relative_to(run.path).as_posix()))
        checkpoints.prune(snapshot.progress, recipe.train.keep_checkpoints, recipe.validation.average)

    trainer.strategy.world.on_leader(write)


def _save_sentence_losses(trainer: Trainer, run: RunFolder) -> None:
    # Under LoRA, the trainer's copy of the frozen base is rounded, so the base is read from the run folder.
    weights, world = with_base(run, trainer.recipe, trainer.weights()), trainer.strategy.world
    losses = sentence_losses(trainer.current_recipe, trainer.data, weights, world)
    world.on_leader(lambda: losses.keep(run.path / FOLDER, trainer.progress.update))
