import shutil
from pathlib import Path

import pytest
from comparisons import in_this_process
from runs import sets

from fpharness.cli.main import run

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def here():
    with in_this_process():
        yield


@pytest.fixture(scope="session")
def _compared(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    (folder / "crippled.toml").write_text('[precision]\nmode = "fp16"\npolicy = "static"\ninit_scale = 1e-7\n')
    arguments = ["compare", str(tiny), "--precision", f"fp32,control,{folder / 'crippled.toml'}", "--device", "cpu"]
    options = sets("train.max_updates=100", "validation.every=100", "search.max_length=20")
    options += sets("train.dropout_masks=torch")  # the masks with which BLEU, too, tells these short runs apart
    with in_this_process():
        assert run([*arguments, "--out", str(folder / "c"), *options]) == 0
    (folder / "crippled.toml").unlink()  # a comparison needs it no more
    return folder / "c"


@pytest.fixture
def compared(_compared, here):
    """A copy of a finished comparison of fp32, control and a crippled fp16, with three seeds."""
    return Path(shutil.copytree(_compared, "c"))


@pytest.fixture
def first_release(here, monkeypatch):
    """A copy of a comparison that the first release wrote. Never write it again: it stands for people's own."""
    monkeypatch.setenv("FPHARNESS_DATA", str(FIXTURES / "format-1" / "data"))
    return Path(shutil.copytree(FIXTURES / "comparison-1", "old"))
