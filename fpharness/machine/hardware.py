"""What a run's summary records about the machine and the software. This module does not import torch."""

from pydantic import Field

from fpharness.json_record import JsonRecord


class Hardware(JsonRecord):
    device: str  # cpu or cuda
    name: str
    threads: int
    system: str
    half_units: dict[str, bool]  # for each half-precision dtype, whether the device has matmul hardware for it
    narrow_units: list[str] = Field(default_factory=list)  # the quantized modes that it runs without emulation
    processes: int


class Versions(JsonRecord):
    fpharness: str
    python: str
    torch: str
    numpy: str
    sentencepiece: str | None = None  # only the translation trainer records this and sacrebleu
    sacrebleu: str | None = None
