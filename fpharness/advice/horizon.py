"""Extrapolates a measurement to a longer run, and to one that switches to BF16 for its last updates.

Only one set of weights is measured, so both extrapolations rest on the assumptions below. ``docs/advise.md`` says how
well they hold.

- **Length.** A model grows more sensitive as it learns, so we let the forward loss grow as the cube root of the length.
  The noise and the drift stay constant, since in published runs a quantized backward pass has a constant cost.
- **The start of training.** A model that has barely learned shows almost no forward loss, so scaling that up would
  predict too little. Over the first updates, we let it grow by at least as much as it does in small language models.
- **The switch.** It removes part of the forward loss and of the drift. Progress that was lost to gradient noise does
  not come back.
"""

from dataclasses import dataclass, replace

from fpharness.advice.cost_model import Sensitivity, predicted_rise, rise_interval

_GROWTH, _MOST_GROWTH = 1 / 3, 1 / 2  # exponents of the length, for the prediction and for its upper bound
# Over the first _EARLY_UPDATES updates, the forward loss grows by at least _EARLY_GAIN * Sensitivity.coarseness.
_EARLY_UPDATES, _EARLY_GAIN = 2000, 0.1
# This maps the share of the run that is in BF16 to the share of the harm that remains. benchmarks/fp4.py measures the
# entries for 0.05 and 0.2.
_REMAINING = {0.0: 1.0, 0.05: 0.7, 0.1: 0.6, 0.2: 0.5}
_LEAST_RECOVERY = 50  # the fewest updates after a switch. No shorter phase in BF16 was tested


@dataclass(frozen=True)
class Outlook:
    """The run that a prediction is for. By default, it is as long as the measured run, and has no switch."""

    stretch: float = 1.0  # its length divided by that of the measured run
    # The share of the first _EARLY_UPDATES updates that this run makes and the measured run did not.
    early: float = 0.0
    tail: float = 0.0  # the share of its updates that come after a switch to BF16

    def _projected(self, measured: Sensitivity, exponent: float) -> Sensitivity:
        remaining, growth = _REMAINING[self.tail], self.stretch**exponent
        least = measured.forward + self.early * _EARLY_GAIN * measured.coarseness
        return replace(
            measured,
            forward=remaining * max(growth * measured.forward, least),
            forward_se=remaining * growth * measured.forward_se,
            drift=remaining * measured.drift,
            drift_se=remaining * measured.drift_se,
        )

    def rise(self, measured: Sensitivity, slope: float) -> float:
        return predicted_rise(self._projected(measured, _GROWTH), slope)

    def interval(self, measured: Sensitivity, slope: float) -> tuple[float, float]:
        low, _ = rise_interval(Outlook(tail=self.tail)._projected(measured, 0), slope)
        _, high = rise_interval(self._projected(measured, _MOST_GROWTH), slope)
        return low, high


def outlooks(updates: int, horizon: int | None) -> list[Outlook]:
    """Return an outlook for each switch that a run of ``horizon`` updates could make. The first has no switch."""
    if horizon is None:
        return [Outlook()]
    stretch, early = max(1, horizon / updates), max(0, min(horizon, _EARLY_UPDATES) - updates) / _EARLY_UPDATES
    return [Outlook(stretch, early, tail) for tail in _REMAINING if not 0 < tail * horizon < _LEAST_RECOVERY]
