"""Check for the optional libraries that only rare formats need."""

from importlib.util import find_spec

from fpharness.errors import InputError


def require(library: str, name: str, package: str | None = None) -> None:
    if find_spec(library) is None:
        raise InputError(f"Reading {name} needs {library}. Install it with: pip install {package or library}")
