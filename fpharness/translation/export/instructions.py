"""Generates an export's README, with the Python code that loads the export and translates with it.

Our own check executes that same code, so the README's example is tested on every export.
"""

from pathlib import Path
from typing import Any

from fpharness.deploy.exporting import load_template
from fpharness.precision.planning import own_list
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.export.writers.portable import Numbering
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine


def _pretrained_values(tokenizer: PretrainedTokenizer) -> dict[str, Any]:
    # An empty source encodes to just the special tokens that surround every source.
    special = tokenizer.source_pieces(tokenizer.with_prefix(None).encode_sources([""])[0])
    return {
        "languages": tokenizer.languages,
        "opening": tokenizer.pieces(tokenizer.opening),
        "before": special[: tokenizer.source_marks[0]],
        "after": special[tokenizer.source_marks[0] :],
        "banned": [[piece] for piece in tokenizer.pieces(tokenizer.vocabulary.never_generated)],
        "two_vocabularies": getattr(tokenizer.backend, "separate_vocabs", False),
    }


class Instructions:
    """Renders a format's template. Its code is executed, so all values come from the run, and none from the export."""

    def __init__(self, engine: Engine, recipe: Recipe, format_name: str, precision: str) -> None:
        self.format_name, tokenizer, search = format_name, engine.tokenizer, engine.search
        if isinstance(tokenizer, PretrainedTokenizer):
            template, values = f"pretrained-{format_name}", _pretrained_values(tokenizer)
        else:
            assert isinstance(tokenizer, Tokenizer)
            numbering = Numbering.of(tokenizer)
            template, values = format_name, {"pieces": numbering.pieces, "ids": numbering.vocabulary}
        self._template = load_template("fpharness.translation.export", template)
        self._values = values | {
            "model": recipe.model,
            "format": format_name,
            "precision": precision,
            "kept_in_fp32": own_list(engine.model),
            "search": search,
            "beam_size": recipe.search.beam_size,
            "prefix": tokenizer.source_prefix,
            "tags": engine.tags,
            "blank_length": len(tokenizer.encode_sources([""])[0]),
            "longest_source": search.max_source_length + sum(tokenizer.source_marks),
            "lowercase": recipe.tokenizer.lowercase,
        }
        self._values["parts"] = load_template("fpharness.translation.export", "parts").make_module(self._values)

    def run(self, folder: Path, beam_size: int) -> dict[str, Any]:
        """Execute the README's code on ``folder``, and return its globals, such as ``translate``."""
        context = self._template.new_context(self._values | {"folder": str(folder), "beam_size": beam_size})
        namespace: dict[str, Any] = {}
        exec(compile("".join(self._template.blocks["code"](context)), "README.md", "exec"), namespace)
        return namespace

    def readme(self, **values: Any) -> str:
        return self._template.render(self._values | values, folder=".")
