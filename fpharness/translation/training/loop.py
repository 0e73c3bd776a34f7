"""The training loop: attempt, validate, save."""

from fpharness.errors import DivergenceError, StoppedError
from fpharness.kernels.backends.hardware import native_quantized_modes
from fpharness.machine.signals import deferred_signals
from fpharness.run.files.events import Start
from fpharness.translation.training.evaluation import sentence_losses_due, validate
from fpharness.translation.training.recorder import Recorder
from fpharness.translation.training.trainer import Trainer


def run_loop(trainer: Trainer, recorder: Recorder) -> None:
    recipe, progress, world = trainer.recipe, trainer.progress, trainer.strategy.world
    with deferred_signals() as stop:
        if not trainer.finished:
            recorder.emit(_start_of(trainer))
        while not trainer.finished:
            update = progress.update
            for event in trainer.attempt():
                recorder.emit(event)

            # Only an applied update shows that the weights are sound, so a skip puts a milestone off.
            applied = progress.update > update
            milestone = (applied and _pass_milestone(trainer)) or trainer.finished
            if (applied or milestone) and sentence_losses_due(trainer, milestone):
                recorder.keep_sentence_losses()
            signal_number = world.highest(stop.signal_number)
            if milestone or signal_number or (applied and progress.update % recipe.train.checkpoint_every == 0):
                trainer.check_weights()
                if milestone and recipe.train.evaluate:
                    recorder.emit(validate(trainer))
                recorder.save()
                if signal_number := world.highest(stop.signal_number):
                    raise StoppedError(signal_number, saved=True)
    if not progress.update:
        raise DivergenceError(f"All {progress.attempt} batches were skipped, so nothing was learnt")


def _pass_milestone(trainer: Trainer) -> bool:
    """Whether validation is due: every so many updates, or else after each epoch."""
    progress, every = trainer.progress, trainer.recipe.validation.every
    closed, progress.epochs_closed = progress.epochs_closed, int(trainer.epoch)
    return progress.update % every == 0 if every else progress.epochs_closed > closed


def _start_of(trainer: Trainer) -> Start:
    progress = trainer.progress
    narrow = {mode.name for mode in trainer.plan.modes if mode.operands}
    return Start(
        attempt=progress.attempt + 1,
        update=progress.update + 1,
        precision=trainer.recipe.precision.mode,
        layer_modes=trainer.recipe.precision.layers,
        target=trainer.recipe.precision.target,
        layer_plans=trainer.layer_plans,
        emulated=sorted(narrow.difference(native_quantized_modes(trainer.device))),
        device=str(trainer.device),
        processes=trainer.strategy.world.size,
        accumulate=trainer.recipe.train.accumulate,
        parameters=trainer.parameter_count,
        planned_updates=trainer.data.planned_updates,
        batches_per_epoch=len(trainer.data.train),
        skipped_before=progress.attempt - progress.update,
    )
