"""Records of where gradients lie in FP16's range, and of quantization error. They can be read without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Histogram:
    """A histogram of the exponents floor(log2 |g|) of gradients that still include the loss scale."""

    values: int  # how many were counted
    zero: float  # the fraction that is zero
    subnormal: float  # the fraction that is subnormal in FP16
    # The number of times that the loss scale could double before FP16 overflows. It is None if all the gradients are
    # zero, or if any has overflowed.
    headroom: float | None
    lowest_exponent: int
    counts: list[int]  # one for each exponent, from lowest_exponent up


@dataclass(frozen=True)
class Rounding:
    """What quantization did to a layer's inputs, weights or gradients."""

    saturated: float  # the fraction that was clipped
    flushed: float  # the fraction that was rounded to zero
    error: float | None  # the norm of the error, relative to the norm of the values


@dataclass(frozen=True)
class LayerGradients:
    dtype: str | None  # the type that the layer computed in, or its quantized mode; None if it did not run
    weights: Histogram | None
    activations: Histogram | None  # the gradient of the layer's output
    rounding: dict[str, Rounding] | None = None  # for each role, in a quantized mode

    def histograms(self) -> list[Histogram]:
        return [histogram for histogram in (self.weights, self.activations) if histogram]
