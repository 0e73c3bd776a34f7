"""The table of precision modes. It is free of torch, so that recipes and ``--help`` can read it."""

from dataclasses import dataclass
from difflib import get_close_matches

from fpharness.errors import InputError


@dataclass(frozen=True)
class Mode:
    name: str
    weights: str = "float32"  # the type of the model's own weights
    autocast: str | None = None
    masters: bool = False
    half_moments: bool = False
    tf32: bool = False

    @property
    def compute(self) -> str:
        return self.autocast or self.weights

    @property
    def scaled(self) -> bool:
        return self.compute == "float16"

    @property
    def masterless(self) -> bool:
        """Whether the optimizer updates half weights directly."""
        return self.weights != "float32" and not self.masters


MODES = {
    mode.name: mode
    for mode in (
        Mode("fp32"),
        Mode("fp16", weights="float16", masters=True),
        Mode("amp", autocast="float16"),
        Mode("tf32", tf32=True),
        Mode("bf16", weights="bfloat16", masters=True),
        Mode("amp-bf16", autocast="bfloat16"),
        Mode("fp16-lean", weights="float16"),
        Mode("fp16-pure", weights="float16", half_moments=True),
    )
}
_ALIASES = {"manual_fp16": "fp16"}


def find_mode(name: str) -> Mode:
    if mode := MODES.get(_ALIASES.get(name, name)):
        return mode
    hint = "".join(f" Did you mean {match}?" for match in get_close_matches(str(name).lower(), MODES, n=1))
    raise InputError(f"There is no precision {name!r}.{hint} The choices are {', '.join(MODES)}.")
