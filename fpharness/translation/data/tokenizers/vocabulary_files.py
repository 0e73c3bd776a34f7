"""Add characters to a pretrained tokenizer by editing its vocabulary files.

transformers' ``add_tokens`` does not work for this. It splits the text at an added token and starts a new word after
it, so "Kočka" comes back as "Koč ka". Here a character becomes an ordinary piece.
"""

import json
from collections.abc import Sequence
from typing import Any

from fpharness.translation.data.hub import using_transformers
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer


def first_new_id(tokenizer: PretrainedTokenizer) -> int:
    """Return the id of the first new piece. Any existing ids and embedding rows from there on move up to make room."""
    backend = tokenizer.backend
    if hasattr(backend, "spm_target"):  # Marian's vocabularies may have gaps
        return len(tokenizer)
    if hasattr(backend, "lang_token_to_id"):  # M2M-100 numbers its languages from the end of its vocabulary
        return len(backend.encoder)
    return max(backend.get_vocab().values()) + 1


def with_characters(tokenizer: PretrainedTokenizer, characters: Sequence[str]) -> PretrainedTokenizer | None:
    """Return a tokenizer with these characters and a larger ``vocab_size``, or None if its kind is not supported."""
    files, first = _Files(tokenizer.files), first_new_id(tokenizer)
    with using_transformers(f"Cannot add characters to the tokenizer of {tokenizer.name}"):
        if tokenizer.backend.is_fast:
            count = _add_to_tokenizer_json(files, tokenizer.backend, characters, first)
        elif tokenizer.sentencepiece_of(target=False):
            count = _add_to_sentencepiece(files, tokenizer, characters, first)
        else:
            count = None
    if count is None:
        return None
    _move_ids(files, first, count)
    growth = count + max(0, first - len(tokenizer))
    sizes = {key: getattr(tokenizer.config, key, None) for key in ("vocab_size", "decoder_vocab_size")}
    files.update_json("config.json", {key: size + growth for key, size in sizes.items() if size})
    files.update_json("tokenizer_config.json", {"clean_up_tokenization_spaces": False})  # True turns "a ?" into "a?"
    extended = tokenizer.with_files(files)
    extended.added += count
    return extended


class _Files(dict[str, bytes]):
    def read_json(self, name: str) -> dict[str, Any]:
        return json.loads(self.get(name, "{}"))

    def update_json(self, name: str, keys: dict[str, Any]) -> None:
        if keys:
            self[name] = json.dumps(self.read_json(name) | keys, ensure_ascii=False).encode()


def _add_to_tokenizer_json(files: _Files, backend: Any, characters: Sequence[str], first: int) -> int | None:
    """Add the characters to a fast tokenizer, and return their number, or None for an unsupported model type.

    The existing added tokens are written into the vocabulary first. Otherwise their ids would move behind those of the
    new characters.
    """
    content = json.loads(backend.backend_tokenizer.to_str())
    model = content["model"]
    pieces = [*backend.convert_ids_to_tokens([*range(first)]), *characters]
    if model["type"] == "Unigram":
        rarest = min(score for _, score in model["vocab"])
        model["vocab"] += [[piece, rarest] for piece in pieces[len(model["vocab"]) :]]
    elif model["type"] == "BPE":
        model["vocab"] = {piece: i for i, piece in enumerate(pieces) if piece is not None}
    else:
        return None
    for name in {*backend.vocab_files_names.values(), "tokenizer.json"}:  # the other vocabulary files would be stale
        files.pop(name, None)
    files.update_json("tokenizer.json", content)
    return len(characters)


def _add_to_sentencepiece(files: _Files, tokenizer: PretrainedTokenizer, characters: Sequence[str], first: int) -> int:
    """Add the characters to Marian's or M2M-100's sentencepiece models and vocabularies. Return how many are new."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    for name in files.keys() & {"source.spm", "target.spm", "sentencepiece.bpe.model"}:
        model = ModelProto.FromString(files[name])
        pieces = {each.piece for each in model.pieces}
        rarest = min(each.score for each in model.pieces)
        for character in characters:
            if character not in pieces and len(character) == 1:
                model.pieces.add(piece=character, score=rarest)
        files[name] = model.SerializeToString()
    sizes = {"vocab.json": tokenizer.config.vocab_size, "target_vocab.json": tokenizer.vocabulary.size}
    vocabularies = {name: files.read_json(name) for name in sizes if name in files}
    new = [each for each in characters if not all(each in known for known in vocabularies.values())]
    added = {token: i for token, i in tokenizer.backend.get_added_vocab().items() if i < first}
    for name, known in vocabularies.items():
        # Both vocabularies must grow equally. If one already has the character, it gets a placeholder instead.
        numbered = {f"<spare {i}>" if each in known else each: i for i, each in enumerate(new, min(first, sizes[name]))}
        files.update_json(name, added | known | numbered)
    return len(new)


def _move_ids(files: _Files, first: int, count: int) -> None:
    def moved(i: Any) -> Any:
        return i + count if isinstance(i, int) and i >= first else i

    for name in ("config.json", "generation_config.json"):
        files.update_json(name, {key: moved(i) for key, i in files.read_json(name).items() if key.endswith("token_id")})
    files.update_json("added_tokens.json", {key: moved(i) for key, i in files.read_json("added_tokens.json").items()})
    if added := files.read_json("tokenizer_config.json").get("added_tokens_decoder"):
        renumbered = {moved(int(i)): token for i, token in added.items()}
        files.update_json("tokenizer_config.json", {"added_tokens_decoder": renumbered})
