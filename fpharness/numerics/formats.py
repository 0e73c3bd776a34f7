"""The table of number formats. It does not import torch, so that recipes and ``--help`` can load it quickly."""

import math
import re
from dataclasses import dataclass

from fpharness.errors import InputError


@dataclass(frozen=True)
class Format:
    """A floating-point format with subnormals."""

    name: str
    bits: int
    mantissa_bits: int
    smallest_normal: float
    largest: float
    dtype: str  # the torch dtype that stores it. FP8 and smaller formats are stored in BF16, which holds them exactly

    @property
    def native(self) -> bool:
        """Return True if a plain cast to ``dtype`` rounds to this format."""
        return self.name == self.dtype

    @property
    def largest_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1


FLOAT64 = Format("float64", 64, 52, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023, "float64")
FLOAT32 = Format("float32", 32, 23, 2.0**-126, (2 - 2.0**-23) * 2.0**127, "float32")
FLOAT16 = Format("float16", 16, 10, 2.0**-14, 65504.0, "float16")
BFLOAT16 = Format("bfloat16", 16, 7, 2.0**-126, (2 - 2.0**-7) * 2.0**127, "bfloat16")
E4M3 = Format("e4m3", 8, 3, 2.0**-6, 448.0, "bfloat16")
E5M2 = Format("e5m2", 8, 2, 2.0**-14, 57344.0, "bfloat16")
E4M3_FNUZ = Format("e4m3fnuz", 8, 3, 2.0**-7, 240.0, "bfloat16")  # the FP8 formats of AMD's MI300
E5M2_FNUZ = Format("e5m2fnuz", 8, 2, 2.0**-15, 57344.0, "bfloat16")
E2M1 = Format("e2m1", 4, 1, 1.0, 6.0, "bfloat16")
INT8 = Format("int8", 8, 7, 128.0, 127.0, "bfloat16")  # modeled as all subnormals, which are evenly spaced
_STANDARD = {each.name: each for each in (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)}  # these reserve codes for NaN


def find_format(name: str) -> Format:
    """Return the format ``eXmY`` or ``intN``. Unless a standard says otherwise, every code is a finite number."""
    name = str(name).lower()
    if name in _STANDARD:
        return _STANDARD[name]
    if (match := re.fullmatch(r"int([2-9]|1[0-6])", name)) and (bits := int(match[1]) - 1):
        return Format(name, 1 + bits, bits, 2.0**bits, 2.0**bits - 1, _dtype_for(bits))
    if (match := re.fullmatch(r"e([1-8])m(1?[0-9])", name)) and sum(map(int, match.groups())) < 16:
        exponent_bits, bits = map(int, match.groups())
        # Values are scaled before they are rounded, so we can choose any exponent bias. We cap the largest exponent at
        # 16, so that the product of two values cannot overflow FP32.
        top = min(2 ** (exponent_bits - 1), 16)
        bottom = max(top + 2 - 2**exponent_bits, -110)
        return Format(name, 1 + exponent_bits + bits, bits, 2.0**bottom, (2 - 2.0**-bits) * 2.0**top, _dtype_for(bits))
    raise InputError(
        f"There is no format {name!r}. Write eXmY with 1 to 8 exponent bits, or intN, with 2 to 16 bits in all."
    )


def _dtype_for(mantissa_bits: int) -> str:
    return "bfloat16" if mantissa_bits <= BFLOAT16.mantissa_bits else "float32"
