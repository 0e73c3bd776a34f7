"""Save the pairs that a run began with, so that resuming it does not depend on the current readers.

A new run saves each split's cleaned pairs in the cache. The entry's key combines two hashes: one of the pairs, and one
of the *inputs*, which are the files' bytes and the settings for reading them. A resume hashes the inputs again, and
loads the entry without parsing anything. Moving a file does not change its hash. An edited file has a new hash, so it
is parsed again, and is refused unless it still gives the same pairs.

The entries are not in the run folder, because people share run folders, and because many runs train on one corpus. So
the entry is missing on another machine, after the cache is deleted, and for a corpus that came through a pipe. The
files are then parsed and checked, as if they had been edited.

Stored runs rely on the hash of the inputs and on the layout of an entry (see ``Split.save``), so neither may change.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from fpharness.observer import SILENT
from fpharness.storage import sha256_of
from fpharness.translation.data.cache import cached, find_cached
from fpharness.translation.data.corpus import Corpus
from fpharness.translation.data.downloads import Locator
from fpharness.translation.data.formats.files import explaining_read_errors, split_member
from fpharness.translation.data.settings import FILE_KEYS, SPLITS, DataSettings

_FOLDER = "pairs"
_NOT_FOR_READING = {
    *FILE_KEYS,
    *(f"{split}_tags" for split in SPLITS),
    *("dir", "downloads", "holdout", "source_prefix", "train_weights"),
}


def hash_inputs(settings: DataSettings, locator: Locator) -> dict[str, str]:
    """Return the hash of each split's files and reading settings. A split that reads from a pipe is left out."""
    hashes = {}
    options = settings.model_dump(exclude=_NOT_FOR_READING, exclude_defaults=True)  # so that new keys change no hash
    for split in SPLITS:
        groups = [[_hash_file(locator.locate(name)) for name in names] for names in settings.files(split)]
        if (any(groups) or settings.synthetic) and not any(None in group for group in groups):
            hashes[split] = hashlib.sha256(json.dumps([groups, options], sort_keys=True).encode()).hexdigest()
    return hashes


def _hash_file(name: str) -> str | None:
    path, member = split_member(name)
    with explaining_read_errors(name):
        return sha256_of(Path(path)) + member if Path(path).is_file() else None


def _key(pairs_hash: str, inputs_hash: str) -> str:
    return hashlib.sha256(f"{pairs_hash} {inputs_hash}".encode()).hexdigest()[:32]


def keep_pairs(corpus: Corpus, inputs: Mapping[str, str]) -> None:
    for name, split in corpus.splits().items():
        if name in inputs:
            cached(_FOLDER, _key(split.sha256, inputs[name]), split.save, SILENT)


def find_kept_pairs(pair_hashes: Mapping[str, str], inputs: Mapping[str, str]) -> dict[str, Path]:
    """Return the cache entry of each split, if one exists for both of its hashes and is undamaged."""
    keys = {name: _key(pair_hashes[name], inputs[name]) for name in inputs if name in pair_hashes}
    return {name: entry for name, key in keys.items() if (entry := find_cached(_FOLDER, key))}
