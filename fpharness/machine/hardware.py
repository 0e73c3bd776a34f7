"""What a summary records of the machine and the software. It can be read without torch."""

from pydantic import Field

from fpharness.json_record import JsonRecord


class Hardware(JsonRecord):
    device: str  # cpu or cuda
    name: str
    threads: int
    system: str
    half_units: dict[str, bool]  # by dtype, whether the device multiplies in it natively
    narrow_units: list[str] = Field(default_factory=list)  # the narrow modes that it multiplies natively
    processes: int


class Versions(JsonRecord):
    fpharness: str
    python: str
    torch: str
    numpy: str
    sentencepiece: str | None = None  # these two only of our trainer
    sacrebleu: str | None = None
