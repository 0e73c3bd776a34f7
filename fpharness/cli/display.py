"""Shows progress on standard error: live bars on a terminal, and plain lines in a file or a pipe."""

import logging
import time
from collections import deque
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from fpharness.cli.output import console, escape_controls, format_duration, write
from fpharness.errors import abridge
from fpharness.numerics.plans import describe_plan
from fpharness.observer import NOTICES, Observer
from fpharness.run.files import events
from fpharness.run.files.summary import metric_name

_SECONDS_BETWEEN_LINES = 30  # for progress without a terminal
_RECENT_UPDATES = 50  # the loss and the speed are averaged over this many


class _NoticeHandler(logging.Handler):
    """Prints each of the wrappers' warnings once. They would repeat, because every validation wraps a model again."""

    def __init__(self, display: "Display") -> None:
        super().__init__()
        self._display, self._shown = display, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            self._display.note(f"Warning: {message}", "bold yellow")


class Display(Observer):
    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}"),
            TimeRemainingColumn(compact=True),
            TextColumn("left"),
            console=self._console,
            speed_estimate_period=120,
        )
        self._status = Text()
        self._live = Live(
            Group(self._bars, self._status),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self._tasks: dict[str, TaskID] = {}
        self._last_printed: dict[str, float] = {}
        self._recent: deque[events.Step] = deque(maxlen=_RECENT_UPDATES)
        self._planned_updates, self._skips = 0, 0
        self._notices = _NoticeHandler(self)

    def __enter__(self) -> Self:
        logging.getLogger(NOTICES).addHandler(self._notices)
        return self

    def __exit__(self, *error: object) -> None:
        logging.getLogger(NOTICES).removeHandler(self._notices)
        self._live.stop()

    def note(self, message: str, style: str = "") -> None:
        write(self._console, message, style)

    def hide_bars(self) -> None:
        """Take the bars off the terminal until the next report of progress."""
        self._live.stop()

    def progress(self, task: str, done: float, total: float | None) -> None:
        if self._console.is_terminal:
            if task != "Training":
                self._status.plain = ""
            self._draw(task, done, total)
        elif time.monotonic() - self._last_printed.setdefault(task, time.monotonic()) > _SECONDS_BETWEEN_LINES:
            self._last_printed[task] = time.monotonic()
            self.note(f"{task}: {done / total:.0%}" if total else f"{task}: {done:,.0f}")

    def _draw(self, task: str, done: float, total: float | None) -> None:
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(escape_controls(task), total=total, completed=int(done))
        self._bars.update(self._tasks[task], completed=done, total=total)
        if total is not None and done >= total:
            self._bars.remove_task(self._tasks.pop(task))
        if self._tasks:
            self._live.start()
        else:
            self._live.stop()

    def event(self, event: events.Event) -> None:
        match event:
            case events.Start():
                self._planned_updates, self._skips = event.planned_updates or 0, event.skipped_before
                where = event.device + (f" with {event.processes} processes" if event.processes > 1 else "")
                plan = describe_plan(event.precision, event.layer_modes, event.target)
                count = f"{event.parameters:,} parameters"
                if (trainable := event.trainable_parameters) and trainable < event.parameters:
                    count = f"{trainable:,} of {count} ({trainable / event.parameters:.2%} trainable)"
                since = f", from update {event.update:,}" if event.update > 1 else ""
                self.note(
                    f"Training {count} in {plan} on {where}{since}: "
                    f"{event.planned_updates:,} updates, {event.batches_per_epoch:,} per epoch."
                )
                if event.emulated:
                    modes = abridge(event.emulated)
                    self.note(f"{modes} will be emulated: the numerics carry over to hardware, but the speed does not.")
            case events.Step():
                self._step(event)
            case events.Skip():
                self._skips += 1
                where = f" in {abridge(event.parameters, 1)}" if event.parameters and event.reason == "gradient" else ""
                action = "retrying" if event.retry else "skipped"
                self.note(f"attempt {event.attempt}: {action}, {event.reason} overflow{where}", "yellow")
            case events.Scale():
                self.note(f"attempt {event.attempt}: loss scale {event.old:,.10g} -> {event.new:,.10g}", "cyan")
            case events.Switch():
                self.note(
                    f"update {event.update}: switching to {describe_plan(event.precision, event.layer_modes)}", "cyan"
                )
            case events.Alert():
                self.note(f"Warning: {event.message}", "bold yellow")
            case events.Validation():
                scores = "".join(f", {metric_name(name)} {value:.2f}" for name, value in event.scores.items())
                figures = f"validation loss {event.loss:.4f}{scores}{' (best so far)' if event.best else ''}"
                self.note(f"update {event.update} (epoch {event.epoch:.2f}): {figures}", "green")

    def _step(self, step: events.Step) -> None:
        self._recent.append(step)
        seconds, tokens = sum(s.seconds for s in self._recent), sum(s.tokens for s in self._recent)
        loss = sum(s.loss * s.tokens for s in self._recent) / tokens
        status = (
            f"update {step.update}/{self._planned_updates}  loss {loss:.3f}  "
            f"{tokens / seconds:,.0f} tokens/s  scale {step.loss_scale:,.10g}  skips {self._skips}"
        )
        if self._console.is_terminal:
            self._status.plain = status
            self.progress("Training", step.update, self._planned_updates)
        elif step.weight_norm is not None:  # true once every train.log_every updates
            seconds_left = seconds / len(self._recent) * max(0, self._planned_updates - step.update)
            self.note(f"{status}  {format_duration(seconds_left)} left")
