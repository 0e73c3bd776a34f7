"""BPE-dropout (Provilkov, Emelianenko and Voita, 2020).

We implement it ourselves, because sentencepiece's version is not reproducible from a seed.
"""

import random
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from fpharness.errors import InputError
from fpharness.translation.data.store import TokenStore
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.data.tokenizers.learnt import SPACE_MARK, Tokenizer

Ids = tuple[int, ...]
_CACHE_SIZE = 2**17  # the number of partly merged words whose possible merges are cached


class SubwordDropout:
    """Splits each word into characters and merges them again, dropping each possible merge with ``probability``.

    A source's prefix and tag keep their usual pieces. So does a sentence that would grow beyond ``longest`` tokens.
    """

    def __init__(self, tokenizer: BaseTokenizer, probability: float, tags: Iterable[str], longest: int) -> None:
        merged = tokenizer.merged_pieces() if isinstance(tokenizer, Tokenizer) else None
        if merged is None:
            raise InputError(
                "train.subword_dropout needs a sentencepiece BPE model, and this tokenizer is of another kind. "
                "Leave that key out."
            )
        self._probability, self._longest = probability, longest
        self._pieces = dict(zip(merged, tokenizer.pieces(list(merged)), strict=True))
        self._ids, self._ranks = {piece: i for i, piece in self._pieces.items()}, merged
        spellable = ((i, piece) for i, piece in self._pieces.items() if all(char in self._ids for char in piece))
        self._letters = {i: tuple(self._ids[char] for char in piece) for i, piece in spellable}
        self._word_starts = {i for i, piece in self._pieces.items() if piece.startswith(SPACE_MARK)}
        self._prefixes = sorted((ids[:-1] for ids in tokenizer.encode_sources({"", *tags})), key=len, reverse=True)
        self._merges = lru_cache(_CACHE_SIZE)(self._find_merges)

    def _find_merges(self, word: Ids) -> list[Ids]:
        """Return the result of each possible merge in the word, ordered by rank and then from left to right."""
        found = []
        for place, pair in enumerate(pairwise(word)):
            left, right = map(self._pieces.get, pair)
            if left and right and (both := self._ids.get(left + right)):
                found.append((self._ranks[both], place, (*word[:place], both, *word[place + 2 :])))
        return [merged for *_, merged in sorted(found)]

    def _merged(self, word: Ids, rng: random.Random) -> Ids:
        while True:
            for merged in self._merges(word):
                if rng.random() >= self._probability:
                    word = merged
                    break
            else:
                return word

    def resplit(self, ids: Sequence[int], kept: int, rng: random.Random) -> list[int]:
        """Return a new segmentation of one sentence. The first ``kept`` ids and the end id stay unchanged."""
        result, word = list(ids[:kept]), Ids()
        for i in ids[kept:-1]:
            if i in self._word_starts:
                result += self._merged(word, rng)
                word = ()
            word += self._letters.get(i, (i,))
        result += (*self._merged(word, rng), ids[-1])
        return result if len(result) <= self._longest else list(ids)

    def store_of(self, store: TokenStore, pairs: np.ndarray, seed: int, position: int) -> TokenStore:
        """Return a store of just these pairs, segmented afresh with random numbers from ``seed`` and ``position``."""
        rng, sentences = random.Random(f"{seed} {position}"), []
        sides = (store.padded(pairs, side).tolist() for side in (0, 1))
        for source, target, lengths in zip(*sides, store.lengths[pairs].tolist(), strict=True):
            kept = next((len(prefix) for prefix in self._prefixes if source[: len(prefix)] == prefix), 1)
            sentences += [self.resplit(source[: lengths[0]], kept, rng), self.resplit(target[: lengths[1]], 1, rng)]
        return TokenStore.of(sentences, store.pad)
