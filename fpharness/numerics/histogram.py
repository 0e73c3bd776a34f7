"""How gradients sit in FP16's range, and what rounding did, as plain numbers that can be read without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Histogram:
    """Counts of floor(log2 |g|) over gradients as the backward pass sees them, which is with the loss scale."""

    values: int
    zero: float  # a share of the values
    subnormal: float  # likewise
    headroom: float | None  # in doublings of the scale; None if the peak is zero or not finite
    lowest_exponent: int
    counts: list[int]  # from that exponent upwards


@dataclass(frozen=True)
class Rounding:
    """What a narrow format did to one role's operands."""

    saturated: float  # a share of the values
    flushed: float  # to zero; likewise
    error: float | None  # the norm of the change, over that of the values


@dataclass(frozen=True)
class LayerGradients:
    dtype: str | None  # the type that the layer computed in, or its narrow mode; None if it did not run
    weights: Histogram | None
    activations: Histogram | None  # of the gradient of its output
    rounding: dict[str, Rounding] | None = None  # by role, in a narrow mode

    def histograms(self) -> list[Histogram]:
        return [histogram for histogram in (self.weights, self.activations) if histogram]
