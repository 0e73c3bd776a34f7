"""An export's README, and the lines in it that translate. The check runs those very lines."""

from pathlib import Path
from typing import Any

from fpharness.deploy.exporting import load_template
from fpharness.precision.planning import own_list
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.export.writers.portable import Numbering
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine


def _pretrained_facts(tokenizer: PretrainedTokenizer) -> dict[str, Any]:
    marks = tokenizer.source_pieces(tokenizer.with_prefix(None).encode_sources([""])[0])
    return {
        "languages": tokenizer.languages,
        "opening": tokenizer.pieces(tokenizer.opening),
        "before": marks[: tokenizer.source_marks[0]],
        "after": marks[tokenizer.source_marks[0] :],
        "banned": [[piece] for piece in tokenizer.pieces(tokenizer.vocabulary.never_generated)],
        "two_vocabularies": getattr(tokenizer.backend, "separate_vocabs", False),
    }


class Instructions:
    """``templates/NAME.jinja`` has the blocks ``code`` and ``notes``. They are filled in from the run alone."""

    def __init__(self, engine: Engine, recipe: Recipe, format_name: str, precision: str) -> None:
        search, tokenizer = engine.search.model_copy(update={"beam_size": recipe.search.beam_size}), engine.tokenizer
        if isinstance(tokenizer, PretrainedTokenizer):
            self._template, facts = (
                load_template("fpharness.translation.export", f"pretrained-{format_name}"),
                _pretrained_facts(tokenizer),
            )
        else:
            assert isinstance(tokenizer, Tokenizer)
            numbering = Numbering.of(tokenizer)
            facts = {"pre_norm": recipe.model.pre_norm, "pieces": numbering.pieces, "ids": numbering.vocabulary}
            self._template = load_template("fpharness.translation.export", format_name)
        self._facts = facts | {
            "model": recipe.model,
            "format": format_name,
            "precision": precision,
            "kept_in_fp32": own_list(engine.model),
            "search": search,
            "beam_size": search.beam_size,
            "spare": search.spare_tokens,
            "prefix": tokenizer.source_prefix,
            "blank": len(tokenizer.encode_sources([""])[0]),
            "longest_source": search.max_source_length + sum(tokenizer.source_marks),
            "lowercase": recipe.tokenizer.lowercase,
        }

    def run(self, folder: Path, beam_size: int) -> dict[str, Any]:
        """Load the export in its own runtime, and give the names that the lines define."""
        context = self._template.new_context(self._facts | {"folder": str(folder), "beam_size": beam_size})
        names: dict[str, Any] = {}
        exec(compile("".join(self._template.blocks["code"](context)), "README.md", "exec"), names)
        return names

    def readme(self, **facts: Any) -> str:
        return self._template.render(self._facts | facts, folder=".")
