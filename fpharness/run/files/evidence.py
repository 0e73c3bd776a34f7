"""``evidence.json``: what a run really did. ``compare/verdicts/objections.py`` decides if that earns a verdict."""

from typing import Literal

from fpharness.json_record import JsonRecord, Number


class Coverage(JsonRecord):
    """How much of the arithmetic ran in the run's format, as a mean over its updates."""

    share: float  # of all matmul and convolution FLOPs
    weight_share: float  # of the FLOPs that multiply a weight, without those that the plan keeps in high precision
    formats: dict[str, float]  # the share of all FLOPs that ran in each format
    missed: dict[str, str]  # the format of each weight that missed its plan, the costliest first


class InputFile(JsonRecord):
    """One of the user's own files that the run read or imported."""

    sha256: str | None  # None if it changed before it could be hashed
    modified: float  # the time of the version that was read
    before_training: bool  # whether it was read before the first update
    changed: bool  # whether it was rewritten while the process ran
    from_torch: bool = False  # whether torch.save wrote it
    in_command: bool = False  # whether the command names it


class Batch(JsonRecord):
    """The model's inputs in one attempt."""

    hashes: list[str]  # of the first input of each of the first few forward passes
    size: int | None  # the first dimension of the first of those
    generator: str  # a hash of the state of torch's random generators


class Weights(JsonRecord):
    """A fixed sample of the trained weights, at three times."""

    initial: list[Number]
    last: list[Number]  # after the last update
    scored: list[Number]  # as the last validation used them
    scored_are_last: bool  # False if the script scored an average, or loaded a checkpoint
    replaced_at: int | None  # the update after which they had values that this run's training never gave them
    overwritten: bool = False  # whether the script had changed the trained weights itself, as by loading a checkpoint


class ScriptEvidence(JsonRecord):
    """What a recipe would have fixed, and a script can change."""

    began: float  # these three are times, in seconds since the epoch
    training_began: float
    ended: float
    architecture: str  # a hash of the printed models and of their parameters' shapes
    optimizers: list[dict[str, str]]  # the settings of each, before its first step
    arguments: dict[str, str]  # the numbers in its command, by option
    environment: dict[str, str]  # the variables that hold a number, and that its code names
    batches: dict[int, Batch]  # by attempt
    weights: Weights
    perturbed_score: Literal["rises", "falls", "unmoved", "unknown"]  # when the trained weights are perturbed
    perturbation_error: str | None = None  # why that is unknown


class Evidence(JsonRecord):
    coverage: Coverage
    quantized_moments: float  # the share of the trained values whose Adam moments were held in 8 or 4 bits
    files: dict[str, InputFile]  # by path, relative to the working directory where that is possible
    script: ScriptEvidence | None = None
