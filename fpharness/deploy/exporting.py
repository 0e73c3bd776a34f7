"""The steps that every export shares: create its folder, and load its templates."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from fpharness.errors import InputError
from fpharness.markdown import escaped
from fpharness.storage import atomically


def refuse_if_exists(output: Path) -> None:
    if os.path.lexists(output):
        raise InputError(f"{output} exists, and an export never overwrites files. Name a new folder with --output.")


@contextmanager
def export_folder(output: Path) -> Iterator[Path]:
    """Yield a temporary folder, which is renamed to ``output`` if the block succeeds and deleted if it fails."""
    refuse_if_exists(output)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}. Choose another --output.") from None
    with atomically(output) as draft:
        draft.mkdir()
        yield draft
        refuse_if_exists(output)  # another process may have created it meanwhile


def load_template(package: str, name: str) -> Template:
    """Load ``templates/NAME.jinja`` from a package.

    The generated code gets executed, so a template must pass every string from a run through the ``literal`` filter.
    """
    loader = PackageLoader(package)
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"literal": repr, "markdown": escaped}
    return environment.get_template(f"{name}.jinja")
