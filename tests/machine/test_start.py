"""Failures at the start of a GPU or of a process group, simulated with mocks."""

import signal
import warnings
from types import SimpleNamespace

import pytest
import torch

from fpharness.errors import InputError, LostProcessError
from fpharness.machine import launch
from fpharness.machine.devices import choose_device
from fpharness.machine.world import joined_world


def old_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn("The driver is too old", stacklevel=1)))


def old_card(monkeypatch):
    answers = {"is_available": True, "get_arch_list": ["sm_75", "sm_90a"], "get_device_capability": (7, 0)}
    for name, answer in (answers | {"get_device_name": "V100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize(("fault", "words"), [(old_driver, "driver is too old"), (old_card, "no kernels for the V100")])
def test_an_unusable_gpu_gets_a_warning_or_an_error(monkeypatch, caplog, fault, words):
    fault(monkeypatch)
    assert choose_device(None).type == "cpu" and words in caplog.text
    with pytest.raises(InputError, match=words):
        choose_device("cuda")


def test_a_machine_without_a_gpu_gets_no_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device(None).type == "cpu" and not caplog.text


def test_a_failure_to_join_the_process_group_gives_its_cause(monkeypatch):
    def without_nccl(*arguments):
        raise RuntimeError("Distributed package doesn't have NCCL built in")

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", without_nccl)
    with pytest.raises(LostProcessError, match="have NCCL built in"), joined_world(torch.device("cpu"), 1):
        pass


@pytest.mark.parametrize(("system", "sent"), [("linux", [signal.SIGINT, signal.SIGTERM]), ("win32", [signal.SIGTERM])])
def test_a_child_is_sent_only_the_signals_that_its_system_has(monkeypatch, system, sent):
    monkeypatch.setattr(launch, "sys", SimpleNamespace(platform=system))
    found = []
    monkeypatch.setattr(launch, "os", SimpleNamespace(killpg=lambda group, number: found.append(number)))
    for number in (signal.SIGINT, signal.SIGTERM):
        launch.pass_on(SimpleNamespace(send_signal=found.append, pid=None), number)
    assert found == sent
