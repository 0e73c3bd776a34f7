"""Everything that a run writes while it trains. Only the leading process touches the disk."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from fpharness.observer import Observer
from fpharness.run.alerts import RECIPE_REMEDIES, Watch
from fpharness.run.files.events import Checkpoint, Event, EventLog, Notice
from fpharness.run.files.example_losses import FOLDER
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.summary import Scores
from fpharness.translation.stored.checkpoints import Checkpoints
from fpharness.translation.stored.opening import with_base
from fpharness.translation.training.evaluation import sentence_losses
from fpharness.translation.training.tensorboard import TensorBoardLog
from fpharness.translation.training.trainer import Trainer


class Recorder:
    """``notices`` is the caller's list of the wrappers' warnings. Each new one is logged after the next event."""

    def __init__(
        self, run: RunFolder, trainer: Trainer, notices: list[Notice], observer: Observer, stack: ExitStack
    ) -> None:
        self._notices, self._logged_notices = notices, set[str]()
        self._run, self._trainer, self._world = run, trainer, trainer.strategy.world
        self._checkpoints = Checkpoints(run, observer)
        self._listeners: list[Callable[[Event], None]] = [observer.event]
        self._began = time.perf_counter()
        self._watch = Watch(RECIPE_REMEDIES)
        self._board: TensorBoardLog | None = None
        self._world.on_leader(lambda: self._open(stack))

    def _open(self, stack: ExitStack) -> None:
        progress = self._trainer.progress
        self._run.summary_path.unlink(missing_ok=True)  # it describes an earlier end
        self._checkpoints.clear_after(progress.attempt)
        self._log = EventLog(self._run.events_path, progress.attempt)
        stack.callback(self._log.close)
        self._listeners.insert(0, self._log.write)
        self._began -= self._log.elapsed
        for event in self._run.events():
            self._watch.alerts_after(event)
            if isinstance(event, Notice):
                self._logged_notices.add(event.message)
        if self._trainer.recipe.train.tensorboard:
            board = self._board = TensorBoardLog(self._run.tensorboard_path, progress.update)
            stack.callback(board.close)
            self._listeners.append(board.write)

    def emit(self, event: Event) -> None:
        """Stamp an event, with the last attempt unless it names its own, and tell the listeners."""
        progress = self._trainer.progress
        attempt, update = event.attempt or progress.attempt, event.update or max(1, progress.update)
        event = replace(event, attempt=attempt, update=update, elapsed=round(time.perf_counter() - self._began, 4))
        for listener in self._listeners:
            listener(event)
        for alert in self._watch.alerts_after(event):
            self.emit(alert)
        while self._notices:
            if (notice := self._notices.pop(0)).message not in self._logged_notices:
                self._logged_notices.add(notice.message)
                self.emit(replace(notice, attempt=attempt, update=update))

    def conclude(self, scores: Scores | None) -> None:
        """Once the run has been scored, if it is."""
        for alert in self._watch.alerts_at_end(scores):
            self.emit(alert)
        if self._board and scores:
            self._board.write_scores(scores, self._trainer.progress.update)

    def save(self) -> None:
        snapshot, recipe = self._trainer.snapshot(), self._trainer.recipe

        def write() -> None:
            self._log.sync()  # the log must reach at least as far as the checkpoint
            path = self._checkpoints.save(snapshot)
            self.emit(Checkpoint(path.relative_to(self._run.path).as_posix()))
            self._checkpoints.prune(snapshot.progress, recipe.train.keep_checkpoints, recipe.validation.average)

        self._world.on_leader(write)

    def keep_sentence_losses(self) -> None:
        trainer = self._trainer
        weights = with_base(self._run, trainer.recipe, trainer.weights())  # the trainer's own base is rounded
        losses = sentence_losses(trainer.recipe, trainer.data, weights, self._world)
        self._world.on_leader(lambda: losses.keep(self._run.path / FOLDER, trainer.progress.update))

    def save_failure(self) -> None:
        snapshot = self._trainer.failure_snapshot()
        self._world.on_leader(lambda: self._checkpoints.save(snapshot, failure=True))
