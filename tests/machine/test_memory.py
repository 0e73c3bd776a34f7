from pathlib import Path

import pytest
import torch
from runs import sets

from fpharness.machine import memory
from fpharness.translation.models.gnmt import GNMT


def exhaust(*arguments, **options):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    "line",
    [
        "check",
        "recipes",
        "train",
        "reproduce demo",
        "compare",
        "translate trained",
        "evaluate trained",
        "replay trained",
        "report trained",
    ],
)
@pytest.mark.parametrize("fail", [exhaust, lambda *arguments: bytes(2**60)], ids=["torch", "python"])
def test_every_command_says_that_memory_ran_out(cli, trained, monkeypatch, line, fail):
    monkeypatch.setattr("fpharness.keys.nest", fail)  # every command reads a recipe
    assert cli(*line.split(), status=1).err.startswith("Error: Out of memory. ")


def test_another_error_is_not_blamed_on_memory(cli, trained, monkeypatch):
    monkeypatch.setattr(GNMT, "encode", lambda *arguments: torch.zeros(2) @ torch.zeros(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        cli("evaluate", trained)


def test_a_search_that_runs_out_names_its_settings(cli, trained, monkeypatch):
    monkeypatch.setattr(GNMT, "encode", exhaust)
    assert "--beam-size" in cli("evaluate", trained, status=1).err


def test_a_job_that_cannot_fit_in_memory_is_refused_before_it_starts(cli, trained, tiny, monkeypatch):
    monkeypatch.setattr(memory, "machine_memory", lambda: 2**26)
    assert "Lower model.hidden_size" in cli("train", tiny, *sets("model.hidden_size=512"), status=1).err
    assert "Lower --nproc" in cli("train", tiny, "--nproc", 2, status=1).err
    assert "A beam of 500 needs at least" in cli("evaluate", trained, "--beam-size", 500, status=1).err
    cli("evaluate", trained)


@pytest.mark.skipif(not Path("/proc/meminfo").exists(), reason="needs Linux")
def test_a_containers_limit_counts(monkeypatch):
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", ["limit"])
    Path("limit").write_text("max\n")
    whole = memory.machine_memory()
    Path("limit").write_text(f"{2**20}\n")
    assert 2**20 <= memory.machine_memory() < whole
