import os

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and tiny models gain nothing from threads

import shutil
import signal
from pathlib import Path

import pytest
import torch
from comparisons import _compared, compared, here  # noqa: F401 (fixtures)
from runs import Outcome, write_tiny_recipe

from fpharness.cli.main import run
from fpharness.kernels.cpu import availability

try:
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")
except ImportError:  # scripts/gpu-check runs without it
    pass


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["FPHARNESS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _signals_are_heard():
    """Under nohup or in the background, a child would inherit that these are ignored. It inherits no handler."""
    for number in (getattr(signal, "SIGHUP", signal.SIGINT), signal.SIGINT):  # Windows has no SIGHUP
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def without_kernels(monkeypatch):
    """As on a machine that has only the fused kernels' references."""
    monkeypatch.setattr(availability, "available", lambda: False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A recipe file that trains in about a second."""
    return write_tiny_recipe(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and checks its exit status."""

    def call(*arguments, status=0):
        capsys.readouterr()
        found = run([str(argument) for argument in arguments])
        outcome = Outcome(*capsys.readouterr())
        assert found == status, outcome.err
        return outcome

    return call


@pytest.fixture(scope="session")
def _trained(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    assert (
        run(["train", str(tiny), "--out", str(out), "--set", "train.max_updates=150", "--set", "validation.every=50"])
        == 0
    )
    return out


@pytest.fixture
def trained(_trained, tmp_path):
    """A copy of a finished FP32 run that translates roughly."""
    return shutil.copytree(_trained, tmp_path / "trained")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FPHARNESS_DATA", "no such folder"))
    if not (folder / "multi30k").is_dir():
        pytest.skip("needs the real corpora: set FPHARNESS_DATA to a folder with multi30k/ and tatoeba/")
    return folder.absolute()
