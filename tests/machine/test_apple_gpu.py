"""A script on Apple's GPU, simulated by marking CPU tensors and holding them to that device's rules."""

import re
from pathlib import Path

import pytest
import torch
import torchgen
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import batch, mlp

from fpharness import Adam, Run
from fpharness.kernels.backends import hardware
from fpharness.kernels.counting.counter import FlopCounter

_TABLE = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
OPERATORS = {entry.partition("(")[0]: entry for entry in _TABLE.split("\n- func: ")}


def has_mps_kernel(name):
    entry = OPERATORS.get(name, "")  # the table leaves out the variants that torch generates
    if re.search(r"\b(MPS|Composite\w+)\b.*: ", entry):
        return True
    delegate = re.search(r"structured_delegate: (\S+)", entry)
    return has_mps_kernel(delegate[1]) if delegate else "dispatch:" not in entry


def is_mps(tensor):
    return getattr(tensor.untyped_storage(), "is_mps", False)


def move(*tensors, to_mps=True):
    for tensor in tensors:
        tensor.untyped_storage().is_mps = to_mps
    return tensors[0]


class MpsRules(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.in_float64 = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) and is_mps(leaf) for leaf in tree_leaves(args)):
            self.seen.add(name := func.__name__.removesuffix(".default"))
            for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
                if move(tensor).dtype == torch.float64:
                    self.in_float64.add(name)
        return result


@pytest.mark.parametrize(("mode", "moments"), [("fp16", "fp32"), ("bf16-lean", "int8"), ("nvfp4", "fp32")])
def test_a_run_needs_no_float64_and_no_operator_that_mps_lacks(monkeypatch, mode, moments):
    monkeypatch.setattr(hardware, "CPU_TYPES", set())
    monkeypatch.setattr(Tensor, "is_mps", property(is_mps), raising=False)
    monkeypatch.setattr(Tensor, "cpu", lambda tensor: move(tensor.clone(), to_mps=False))
    model, (inputs, targets) = nn.Sequential(nn.Linear(4, 4), *mlp()), batch()
    move(inputs, targets, *model.parameters())

    def losses(rows):
        return (model(inputs[rows]) - targets[rows]).square()[:, 0]

    with MpsRules() as rules, Run("run", precision=mode) as run:
        wrapper, optimizer = run.wrap(model, grad_clip=1, loss_scale=64), Adam(model.parameters(), moments=moments)
        for _ in range(2):
            assert wrapper.step(losses(torch.arange(16)).mean(), optimizer).applied
        run.validate(losses, torch.arange(16).split(8))
    assert "tanh" in rules.seen and not has_mps_kernel("mkldnn_rnn_layer")
    assert not rules.in_float64 and not [name for name in rules.seen if not has_mps_kernel(name)]


def test_validation_leaves_the_gpus_generator_as_it_was(monkeypatch):
    generator = torch.Generator().manual_seed(5)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_: torch.device("mps"))
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    with Run("run") as run:
        run.wrap(model := mlp())
        torch.rand(3, generator=generator)
        before = generator.get_state()
        run.validate(lambda inputs: model(inputs)[:, 0].square(), [batch()[0]])
        assert torch.equal(generator.get_state(), before)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(("inputs_learn", "matmuls"), [(False, 2), (True, 3)])
def test_the_linear_operators_of_mps_are_counted(inputs_learn, matmuls):
    """On a CPU, only a nested tensor goes to ``linear`` and ``linear_backward``, as every tensor does on MPS."""
    layer = nn.Linear(4, 7)
    inputs = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], requires_grad=inputs_learn)
    with (counter := FlopCounter()).installed():
        layer(inputs).to_padded_tensor(0).sum().backward()
    assert counter.flops.total() == matmuls * 2 * 5 * 4 * 7
