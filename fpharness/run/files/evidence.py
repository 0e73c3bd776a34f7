"""The fields of ``evidence.json``, which records what a run really did.

``compare/verdicts/`` decides whether these facts are enough for a verdict.
"""

from typing import Literal

from fpharness.json_record import JsonRecord, Number


class Coverage(JsonRecord):
    """How much of the arithmetic ran in the run's format, as a mean over its updates."""

    share: float  # the fraction of all matmul and convolution FLOPs
    weight_share: float  # the fraction of weight matmul FLOPs, ignoring layers that the plan keeps in high precision
    formats: dict[str, float]  # the share of all FLOPs that ran in each format
    missed: dict[str, str]  # the actual format of each weight that did not follow the plan, costliest first

    def scaled(self, fraction: float) -> "Coverage":
        """Return the coverage of a run in which only this fraction of the updates followed the plan."""
        shares = {"share": fraction * self.share, "weight_share": fraction * self.weight_share}
        return self.model_copy(update=shares | {"formats": {key: fraction * n for key, n in self.formats.items()}})


class InputFile(JsonRecord):
    """One of the user's own files that the run read or imported."""

    sha256: str | None  # None if it changed before it could be hashed
    modified: float  # the modification time of the version that was read
    before_training: bool  # whether it was read before the first update
    changed: bool  # whether it was rewritten while the process ran
    from_torch: bool = False  # whether torch.save wrote it
    in_command: bool = False  # whether the command names it


class Batch(JsonRecord):
    """The model's inputs in one attempt."""

    hashes: list[str]  # a hash of the first input of each of the first few forward passes
    size: int | None  # the batch size: the first dimension of the first input
    generator: str  # a hash of the state of torch's random generators


class Weights(JsonRecord):
    """A fixed sample of the trained weights, taken before training, after it, and at the last validation."""

    initial: list[Number]
    last: list[Number]  # after the last update
    scored: list[Number]  # during the last validation
    scored_are_last: bool  # False if the script scored an average, or loaded a checkpoint
    replaced_at: int | None  # the first update at which the weights had values that this run cannot have produced
    overwritten: bool = False  # whether the script had changed the trained weights itself, as by loading a checkpoint
    restored_from: int | None = None  # if the scored weights are exactly those of an earlier update, that update


class ScriptEvidence(JsonRecord):
    """The facts that a recipe fixes, but that can differ between two runs of a script."""

    began: float  # these three are times, in seconds since the epoch
    training_began: float
    ended: float
    architecture: str  # a hash of the printed models and of their parameters' shapes
    optimizers: list[dict[str, str]]  # the settings of each optimizer, before its first step
    arguments: dict[str, str]  # the numbers in its command, by option
    environment: dict[str, str]  # the numeric environment variables that its source code mentions
    batches: dict[int, Batch]  # by attempt
    weights: Weights
    perturbed_score: Literal["rises", "falls", "unmoved", "unknown"]  # how the score reacts to noise in the weights
    perturbation_error: str | None = None  # why perturbed_score is "unknown"


class Evidence(JsonRecord):
    coverage: Coverage
    quantized_moments: float  # the share of the trained values whose Adam moments were held in 8 or 4 bits
    files: dict[str, InputFile]  # by path, relative to the working directory where that is possible
    script: ScriptEvidence | None = None
