import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def first_release(here, monkeypatch):
    """A copy of a comparison that the first release wrote. Never write it again: it stands for people's own."""
    monkeypatch.setenv("FPHARNESS_DATA", str(FIXTURES / "format-1" / "data"))
    return Path(shutil.copytree(FIXTURES / "comparison-1", "old"))
