"""Checking for an optional library before it is imported."""

import shlex
from importlib.util import find_spec

from fpharness.errors import InputError

_PIP_NAMES = {"google.protobuf": "protobuf", "transformers": "transformers>=5.27", "webvtt": "webvtt-py"}


def _is_installed(module: str) -> bool:
    # Look for the top-level package first, because find_spec raises an error if a module's parent is missing.
    return bool(find_spec(module.partition(".")[0]) and find_spec(module))


def require(purpose: str, *modules: str) -> None:
    """If a module is missing, raise an error that says "``purpose`` needs it", and gives the pip command."""
    if missing := [module for module in modules if not _is_installed(module)]:
        packages = shlex.join(_PIP_NAMES.get(module, module) for module in missing)
        raise InputError(f"{purpose} needs {' and '.join(missing)}. Install it with: pip install {packages}")
