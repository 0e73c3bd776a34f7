"""Hashing a sample of the training batches. The size of the sample grows with the logarithm of the run's length."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fpharness.machine.generators import torch_generator_states
from fpharness.run.files.evidence import Batch
from fpharness.run.fingerprints import fingerprint

_MOST_HASHES = 8  # per attempt
_DIGITS = 16  # each hash is truncated to this many hexadecimal digits


def _is_sampled(attempt: int) -> bool:
    """Return True for 1 to 8, and then for four attempts in each doubling: 10, 12, 14, 16, 20, 24 and so on."""
    return attempt % (1 << max(0, attempt.bit_length() - 3)) == 0


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


class BatchSamples:
    """Hashes the first input tensor of the sampled forward passes.

    The other inputs are left out, because some, such as an RNN's state, may vary with the precision.
    """

    def __init__(self) -> None:
        self.batches: dict[int, Batch] = {}
        self._hashes: list[str] = []
        self._size: int | None = None
        self._first: int | None = 1  # the attempt at which the current sample began, or None between samples
        self._left = 1  # the attempts that remain in the current sample

    def note_pass(self, inputs: Any) -> None:
        if self._first is None or inputs is None or len(self._hashes) >= _MOST_HASHES:
            return
        first = next(tensors_in(inputs), None)
        # A script may cast its inputs to match half-precision weights, so we hash both casts.
        if first is not None and first.is_floating_point():
            versions = [first.detach().bfloat16(), first.detach().half()]
        else:
            versions = [inputs if first is None else first]
        if not self._hashes:
            self._size = first.size(0) if first is not None and first.dim() else None
        self._hashes += [fingerprint(version)[:_DIGITS] for version in versions]

    def after_attempt(self, attempts: int, models: int) -> None:
        """Finish or start a sample.

        A sample spans one attempt of each model, since one model's output may be another's input.
        """
        self._left -= 1
        if self._first is not None and not self._left:
            if self._hashes:
                generator = fingerprint(torch_generator_states())[:_DIGITS]
                self.batches[self._first] = Batch(hashes=self._hashes, size=self._size, generator=generator)
            self._first, self._hashes = None, []
        if self._first is None and _is_sampled(attempts + 1):
            self._first, self._left = attempts + 1, models
