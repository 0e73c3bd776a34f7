"""The interface through which a comparison creates its training jobs and reads their results.

``compare/script/source.py`` implements it for a user's command, and ``translation/experiments/compare/source.py`` for a
recipe. The command line chooses between them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from fpharness.compare.arms import Arm
from fpharness.compare.draft import Draft
from fpharness.compare.jobs import Job
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.report.provenance import Provenance
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.results.records import RunRecord
from fpharness.run.files.folder import RunFolder


class RunReader(NamedTuple):
    """The functions that read a script's runs, or a recipe's. ``report`` needs only these, not a ``JobSource``."""

    record_of: Callable[[RunFolder], RunRecord]
    provenance_of: Callable[[ComparedRuns], Provenance]


class JobSource(Protocol):
    draft: Draft
    reader: RunReader
    needs_trust: bool  # whether `compare --out FOLDER` needs --trust-code to continue the comparison

    def prepare(self, arms: Sequence[Arm]) -> dict[str, str]:
        """Check the arms, and get ready to make their jobs. Return, by label, why this machine cannot run an arm."""

    def save(self, plan: ComparisonPlan) -> None:
        """Write the plan to the folder, along with any files that the prepared arms' jobs will read."""

    def job(self, label: str, seed: int, run: RunFolder, loss_only: bool) -> Job:
        """Return the job that trains a prepared arm into ``run``. With ``loss_only``, only its loss will be read."""

    def estimate(self, jobs: Sequence[Job], devices: Sequence[str]) -> str:
        """Return a sentence that tells the user what these jobs will cost."""

    def measure(self, compared: ComparedRuns) -> ComparedRuns:
        """Return ``compared`` with the measurements added that need a loaded model. ``report`` cannot make those."""
