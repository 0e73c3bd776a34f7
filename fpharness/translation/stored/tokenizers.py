"""Save and open a run's own copy of its tokenizer, which is ``tokenizer.model`` or the folder ``pretrained``."""

from fpharness.errors import InputError
from fpharness.json_record import JsonRecord
from fpharness.run.files.folder import RunFolder
from fpharness.storage import sha256_of, write_file
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.data.tokenizers.vocabulary_files import first_new_id
from fpharness.translation.recipe.schema import Recipe

_ORIGIN = "origin.json"
_NOT_TOKENIZER_FILES = (_ORIGIN, "config.json")


class _Origin(JsonRecord):
    name: str
    revision: str | None
    ties: dict[str, str]
    # The number of added characters. Earlier releases did not record it, so their LoRA runs keep the embeddings of
    # those characters frozen.
    added: int = 0


def keep_tokenizer(run: RunFolder, tokenizer: BaseTokenizer, recipe: Recipe) -> None:
    if isinstance(tokenizer, Tokenizer):
        write_file(run.tokenizer_path, tokenizer.model)
        return
    assert isinstance(tokenizer, PretrainedTokenizer)
    run.pretrained_path.mkdir()
    for name, content in tokenizer.files.items():
        write_file(run.pretrained_path / name, content)
    origin = _Origin(
        name=str(recipe.model.pretrained), revision=recipe.model.revision, ties=tokenizer.ties, added=tokenizer.added
    )
    origin.write(run.pretrained_path / _ORIGIN)


def open_tokenizer(run: RunFolder, recipe: Recipe) -> BaseTokenizer:
    """Return the run's tokenizer, with the recipe's lowercasing, languages and source prefix."""
    tokenizer: BaseTokenizer
    run.intact(run.pretrained_path if recipe.model.pretrained else run.tokenizer_path)
    if recipe.model.pretrained:
        if not (run.pretrained_path / _ORIGIN).is_file():
            raise InputError(f"{run.pretrained_path / _ORIGIN} is missing. Copy the run folder again.")
        tokenizer = pretrained = PretrainedTokenizer(run.pretrained_path, str(run.pretrained_path), recipe.tokenizer)
        origin = _Origin.read(run.pretrained_path / _ORIGIN)
        pretrained.ties, pretrained.added = origin.ties, origin.added
    else:
        tokenizer = Tokenizer.load(run.tokenizer_path, recipe.tokenizer.lowercase)
    return tokenizer.with_prefix(recipe.data.source_prefix)


def tokenizer_to_train_on(run: RunFolder, recipe: Recipe) -> BaseTokenizer:
    """Return the tokenizer for a new run that starts from this one.

    If an earlier release did not store the number of added characters, it is computed here.
    """
    tokenizer = open_tokenizer(run, recipe)
    if isinstance(tokenizer, PretrainedTokenizer) and not tokenizer.added and run.initial_path.exists():
        initial = open_tokenizer(RunFolder.open(run.initial_path), recipe)
        assert isinstance(initial, PretrainedTokenizer)
        tokenizer.added = first_new_id(tokenizer) - first_new_id(initial)
    return tokenizer


def tokenizer_hashes(run: RunFolder) -> list[str]:
    """Return the SHA-256 of each of the tokenizer's files, without loading it."""
    if not run.pretrained_path.is_dir():
        return [sha256_of(run.tokenizer_path)]
    paths = sorted(run.pretrained_path.iterdir())
    return [sha256_of(path) for path in paths if not path.name.endswith(_NOT_TOKENIZER_FILES)]
