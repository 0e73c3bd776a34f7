"""An export's README, and the lines in it that translate. The check runs those very lines."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

Translate = Callable[[list[str]], list[str]]


class Instructions:
    """``templates/NAME.jinja`` has the blocks ``code`` and ``notes``. Every value enters code as a literal."""

    def __init__(self, name: str, **facts: Any) -> None:
        self._environment = Environment(
            loader=PackageLoader("fpharness.export"),
            undefined=StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        self._environment.filters["literal"] = repr
        self._template, self._facts = self._environment.get_template(f"{name}.jinja"), facts

    def load_greedy(self, folder: Path) -> Translate:
        """Load the export in its own runtime."""
        context = self._template.new_context(self._facts | {"folder": str(folder), "beam_size": 1})
        names: dict[str, Any] = {}
        exec(compile("".join(self._template.blocks["code"](context)), "README.md", "exec"), names)
        return names["translate"]

    def readme(self, **facts: Any) -> str:
        return self._template.render(self._facts | facts, folder=".")
