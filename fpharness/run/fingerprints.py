"""Hashing values, to tell whether two runs saw the same ones."""

import hashlib
from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from fpharness.numerics.tensors import local, upcast
from fpharness.torch_compat import without_function_modes

_DEEPEST = 6  # the depth is limited because objects may refer to each other in a cycle


def _contents(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor):
        parts = value.unbind() if value.is_nested else [local(value.detach()).to_dense()]
        yield from (upcast(part).numpy(force=True).tobytes() for part in parts)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str | bytes | Number | np.generic | range | slice | PurePath):
        yield ascii(value).encode()
    elif depth < _DEEPEST:
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for item in value if isinstance(value, list | tuple | np.ndarray) else fields.values():
            yield from _contents(item, depth + 1)


def fingerprint(value: Any) -> str:
    """Return a hash of the tensors, arrays, numbers and strings inside ``value``."""
    digest = hashlib.sha256()
    with without_function_modes():
        for content in _contents(value, 0):
            digest.update(content)
    return digest.hexdigest()
