"""``run.json``, and the format version that it shares with the summary."""

from fpharness.json_record import JsonRecord

FORMAT_VERSION = 1


class Versioned(JsonRecord):
    """All that can be read of a file of any format."""

    format_version: int = FORMAT_VERSION


class RunOrigin(Versioned):
    """What is fixed when a run begins."""

    name: str
    corpus: dict[str, str]  # the SHA-256 of each split
    base_recipe: str  # TOML, before the command line's changes


class RunInfo(RunOrigin):
    recipe: str  # TOML, as training last took it up
    files: dict[str, str] | None = None  # the SHA-256 of each that the results rest on, by its path in the folder
